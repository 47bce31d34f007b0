# Trains only a head on --init.
freeze_backbone: true
crop: {min_scale: 0.5}
epochs: 10
batch_size: 64
optim: {lr: 3.0e-3, warmup_epochs: 1}
