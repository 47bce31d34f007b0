# The MAE paper's ViT-H; its result needs --epochs 1600.
# Published: 86.9% top-1 on ImageNet-1k after fine-tuning.
config: vit_base
backbone: vit_huge_patch14_224
