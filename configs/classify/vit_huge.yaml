# The MAE paper's fine-tuning of ViT-H. Give --init.
# Published: 86.9% top-1 on ImageNet-1k.
config: vit_large
backbone: vit_huge_patch14_224
drop_path: 0.3
