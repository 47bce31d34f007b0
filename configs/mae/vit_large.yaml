# He et al., 2021. Published: 85.9% after fine-tuning, with --epochs 1600. Not run to the end by us.
config: vit_base
backbone: vit_large_patch16_224
