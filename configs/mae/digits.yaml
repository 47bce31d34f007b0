# A very small ViT for the embedded digits. It runs when there are no arguments.
out: runs/mae-digits
backbone: vit_tiny_patch16_224
backbone_args: {embed_dim: 64, depth: 3, num_heads: 2}
image_size: 16
patch_size: 4
mask_ratio: 0.6
decoder: {kind: cross, width: 64, depth: 1, heads: 2}
crop: {min_scale: 0.9, max_aspect: 1.1, flip: false}
steps: 400
batch_size: 128
optim: {name: muon, lr: 5.0e-3, betas: [0.9, 0.95], warmup_epochs: 2}
