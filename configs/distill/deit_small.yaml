# DeiT-S with a RegNetY-16GF as --teacher (Touvron et al., 2020).
# Published: 81.2% top-1 on ImageNet-1k.
config: deit_base
backbone: deit_small_patch16_224
