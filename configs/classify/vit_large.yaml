# The MAE paper's fine-tuning of ViT-L. Give --init.
# Published: 85.9% top-1 on ImageNet-1k.
config: vit_base
backbone: vit_large_patch16_224
drop_path: 0.2
epochs: 50
optim: {base_lr: 1.0e-3, layer_decay: 0.75}
