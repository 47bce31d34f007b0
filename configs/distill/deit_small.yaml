# DeiT with distillation (Touvron et al., 2020). Published: 81.2%. Not run to the end by us.
config: deit_base
backbone: deit_small_patch16_224
