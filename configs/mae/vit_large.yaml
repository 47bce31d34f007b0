# The MAE paper's ViT-L; its result needs --epochs 1600.
# Published: 85.9% top-1 on ImageNet-1k after fine-tuning.
config: vit_base
backbone: vit_large_patch16_224
