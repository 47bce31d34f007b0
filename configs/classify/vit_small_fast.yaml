# vit_base_fast on ViT-S; give --init. Measured: each lever at 32 px on CIFAR-10. Not measured: this recipe's speed or
# accuracy. We have no ImageNet result of our own.
config: vit_base_fast
backbone: vit_small_patch16_224
