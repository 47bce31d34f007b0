# DeiT-S from scratch (Touvron et al., 2020).
# Published: 79.9% top-1 on ImageNet-1k.
config: deit_base
backbone: deit_small_patch16_224
