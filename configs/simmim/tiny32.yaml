# A three-stage Swin of 1.3 M parameters for 32-pixel images. It hides 8-pixel squares.
backbone: swin_tiny_patch4_window7_224
backbone_args: {embed_dim: 48, depths: [2, 2, 2], num_heads: [2, 4, 8]}
image_size: 32
patch_size: 2
window_size: 4
mask_ratio: 0.5
hog: 0.8
crop: {min_scale: 0.6}
epochs: 5
batch_size: 64
optim: {name: muon, lr: 3.0e-3, warmup_epochs: 0.5, clip: 5.0}
