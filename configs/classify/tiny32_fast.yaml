# A short fine-tuning for a ViT on 32-pixel images, with gentle crops and most of it at 20 pixels.
# Measured on CIFAR-10: docs/performance.md.
config: tiny32_plain
early_sizes: [20, 20, 20, 20]
crop: {min_scale: 0.8}
epochs: 10
optim: {lr: 3.0e-3, head_scale: 3}
