# Adapts the weights of --init to your images, at a low learning rate.
crop: {min_scale: 0.67}
epochs: 50
batch_size: 256
optim: {base_lr: 5.0e-5, warmup_epochs: 5, clip: 5.0}
