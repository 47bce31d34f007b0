# vit_base_fast on ViT-S, with a batch that suits tens of thousands of images.
config: vit_base_fast
backbone: vit_small_patch16_224
decoder: {width: 256, heads: 8}
epochs: 400
batch_size: 512
optim: {warmup_epochs: 20}
