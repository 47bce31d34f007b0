# classify/tiny32 for a ViT with few labels and more time: CutMix keeps it from memorising them.
# Measured on CIFAR-10: docs/performance.md.
config: tiny32
early_sizes: [20, 20, 24, 24]
crop: {min_scale: 0.8}
augment: {magnitude: 7, mixup: 0.3, cutmix: 1.0}
epochs: 70
optim: {lr: 4.0e-3, schedule: linear, warmup_epochs: 3, weight_decay: 0.1, layer_decay: 0.78, head_scale: 2}
