# Fine-tunes a Swin from simmim/tiny32, or trains one from scratch.
config: tiny32
backbone: swin_tiny_patch4_window7_224
backbone_args: {embed_dim: 48, depths: [2, 2, 2], num_heads: [2, 4, 8]}
patch_size: 2
window_size: 4
crop: {min_scale: 0.9}
augment: {operations: 1}
batch_size: 64
optim: {lr: 4.0e-3, schedule: linear, muon_momentum: 0.85, layer_decay: 0.9}
