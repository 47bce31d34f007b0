# DeiT from scratch (Touvron et al., 2020). Published: 72.2%. Not run to the end by us.
config: deit_base
backbone: deit_tiny_patch16_224
