# A ViT of 1.2 M parameters for 32-pixel images, with the cross-attention decoder. Results: docs/performance.md.
backbone: vit_tiny_patch16_224
backbone_args: {embed_dim: 128, depth: 6, num_heads: 4}
image_size: 32
patch_size: 4
decoder: {kind: cross, width: 128, depth: 2, heads: 4}
predict_ratio: 0.25
crop: {min_scale: 0.6}
epochs: 12
batch_size: 256
optim: {name: muon, lr: 3.0e-3, betas: [0.9, 0.95], warmup_epochs: 1}
