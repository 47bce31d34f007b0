# DeiT-Ti with a RegNetY-16GF as --teacher (Touvron et al., 2020).
# Published: 74.5% top-1 on ImageNet-1k.
config: deit_base
backbone: deit_tiny_patch16_224
