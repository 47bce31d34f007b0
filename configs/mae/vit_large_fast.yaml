# vit_base_fast on ViT-L.
config: vit_base_fast
backbone: vit_large_patch16_224
