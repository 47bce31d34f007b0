# For the embedded digits.
backbone: vit_tiny_patch16_224
image_size: 16
patch_size: 4
crop: {min_scale: 0.8, max_aspect: 1.2, flip: false}
label_smoothing: 0.1
backbone_args: {embed_dim: 64, depth: 3, num_heads: 2}
steps: 300
batch_size: 64
optim: {name: muon, lr: 3.0e-3}
