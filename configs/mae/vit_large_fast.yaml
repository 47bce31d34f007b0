# vit_base_fast on ViT-L. Measured: each lever at 32 px on CIFAR-10. Not measured: this recipe's speed or accuracy.
# We have no ImageNet result of our own.
config: vit_base_fast
backbone: vit_large_patch16_224
