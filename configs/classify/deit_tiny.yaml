# DeiT-Ti from scratch (Touvron et al., 2020).
# Published: 72.2% top-1 on ImageNet-1k.
config: deit_base
backbone: deit_tiny_patch16_224
