# A ViT on 32-pixel images without --init, with crops and flips only.
# Measured on CIFAR-10: 54.0%.
backbone: vit_tiny_patch16_224
backbone_args: {embed_dim: 128, depth: 6, num_heads: 4}
image_size: 32
patch_size: 4
pool: avg
crop: {min_scale: 0.6}
label_smoothing: 0.1
epochs: 10
folds: 3
batch_size: 128
optim: {name: muon, lr: 2.0e-3, warmup_epochs: 1}
