# deit_base_fast on DeiT-S.
config: deit_base_fast
backbone: deit_small_patch16_224
