# classify/tiny32 with progressive resolution, for a ViT. Measured on CIFAR-10: docs/performance.md.
config: tiny32
early_sizes: [20, 24, 24]
crop: {min_scale: 0.8}
augment: {magnitude: 4}
epochs: 22
optim: {lr: 4.0e-3, head_scale: 2}
