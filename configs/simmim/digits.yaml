# A very small Swin for the embedded digits. It runs when there are no arguments.
out: runs/simmim-digits
backbone: swin_tiny_patch4_window7_224
backbone_args: {embed_dim: 32, depths: [2, 2], num_heads: [1, 2]}
image_size: 16
patch_size: 2
window_size: 4
mask_ratio: 0.5
crop: {min_scale: 0.9, max_aspect: 1.1, flip: false}
steps: 300
batch_size: 64
optim: {name: muon, lr: 5.0e-3, warmup_epochs: 1}
