# The default for photos without --init. Starting from trained weights nearly always does better. No accuracy measured.
backbone: resnet18
crop: {min_scale: 0.35}
augment: {operations: 2, magnitude: 7}
label_smoothing: 0.1
epochs: 100
batch_size: 64
optim: {lr: 2.0e-3, warmup_epochs: 5}
