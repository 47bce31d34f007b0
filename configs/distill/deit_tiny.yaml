# DeiT with distillation (Touvron et al., 2020). Published: 74.5%. Not run to the end by us.
config: deit_base
backbone: deit_tiny_patch16_224
