# tiny32 with small images first, for a ViT.
# Measured on CIFAR-10: 73.5% after mae/tiny32_fast.
config: tiny32
early_sizes: [20, 20, 20, 20, 24]
crop: {min_scale: 0.9}
augment: {operations: 3, magnitude: 4}
label_smoothing: 0.2
epochs: 20
batch_size: 96
optim: {lr: 6.0e-3, schedule: linear, weight_decay: 0.3, head_scale: 2}
