# vit_base_fast on ViT-S, with a batch that suits tens of thousands of images. Measured: each lever at 32 px on
# CIFAR-10. Not measured: this recipe's speed or accuracy. We have no ImageNet result of our own.
config: vit_base_fast
backbone: vit_small_patch16_224
decoder: {width: 256, heads: 8}
epochs: 400
batch_size: 512
optim: {warmup_epochs: 20}
