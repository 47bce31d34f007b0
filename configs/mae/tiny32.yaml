# A ViT of 1.2 M parameters for 32-pixel images.
# Measured on CIFAR-10: 77.0% after classify/tiny32.
backbone: vit_tiny_patch16_224
backbone_args: {embed_dim: 128, depth: 6, num_heads: 4}
image_size: 32
patch_size: 4
decoder: {kind: cross, width: 128, depth: 1, heads: 4, hog: 0.8}
predict_ratio: 0.25
crop: {min_scale: 0.7}
epochs: 34
batch_size: 256
optim: {name: muon, lr: 4.0e-3, betas: [0.9, 0.95], weight_decay: 0.1, warmup_epochs: 0.5}
