# tiny32 for longer, with mixup and CutMix, for a ViT and a few thousand labels.
# Measured on CIFAR-10: 73.8% from transformers' encoder.
config: tiny32
early_sizes: [20, 20, 24, 24]
crop: {min_scale: 0.8}
augment: {magnitude: 7, mixup: 0.3, cutmix: 1.0}
epochs: 70
optim: {lr: 4.0e-3, schedule: linear, warmup_epochs: 3, weight_decay: 0.1, layer_decay: 0.78, head_scale: 2}
