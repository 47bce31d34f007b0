# classify/tiny32 on a short schedule with gentle crops, most of it at 20 pixels. For ViTs only.
# Measured on CIFAR-10: docs/performance.md.
config: tiny32
early_sizes: [20, 20, 20, 20]
crop: {min_scale: 0.8}
epochs: 10
optim: {lr: 3.0e-3, head_scale: 3}
