# DeiT-Ti, or the model of --init, on a short schedule for photos.
backbone: deit_tiny_patch16_224
crop: {min_scale: 0.35}
augment: {operations: 2, magnitude: 5, mixup: 0.8, cutmix: 1.0}
label_smoothing: 0.1
loss: soft
epochs: 50
batch_size: 64
optim: {lr: 3.0e-4, warmup_epochs: 3, clip: 1.0}
