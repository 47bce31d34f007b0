# DeiT from scratch (Touvron et al., 2020). Published: 79.9%. Not run to the end by us.
config: deit_base
backbone: deit_small_patch16_224
