# deit_base_fast on DeiT-Ti.
config: deit_base_fast
backbone: deit_tiny_patch16_224
