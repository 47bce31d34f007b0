# A student of 1.2 M parameters for 32-pixel images, with large patches so that it is quick.
# Measured on CIFAR-10: 63.9% with the soft loss.
backbone: vit_tiny_patch16_224
backbone_args: {embed_dim: 128, depth: 6, num_heads: 4}
image_size: 32
patch_size: 8
crop: {min_scale: 0.6}
label_smoothing: 0.1
epochs: 5
batch_size: 128
optim: {name: muon, lr: 2.0e-3, warmup_epochs: 0.5}
