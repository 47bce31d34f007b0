# deit_base_fast on DeiT-S. Measured: each lever at 32 px on CIFAR-10. Not measured: this recipe's speed or accuracy.
# We have no ImageNet result of our own.
config: deit_base_fast
backbone: deit_small_patch16_224
