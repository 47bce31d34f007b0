# Fine-tunes --init on 32-pixel images.
# Measured on CIFAR-10: 77.0% after mae/tiny32.
config: tiny32_plain
crop: {min_scale: 0.7}
augment: {operations: 2, magnitude: 5}
epochs: 24
optim: {lr: 2.5e-3, layer_decay: 0.75, head_scale: 3}
