# Fine-tuning on 32-pixel images, after mae/tiny32 or from any --init. Measured on CIFAR-10: docs/performance.md.
config: tiny32_plain
crop: {min_scale: 0.7}
augment: {operations: 2, magnitude: 5}
epochs: 24
optim: {lr: 2.5e-3, layer_decay: 0.75, head_scale: 3}
