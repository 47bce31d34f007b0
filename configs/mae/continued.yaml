# Adapts the weights of --init to your images, at a low learning rate.
epochs: 50
batch_size: 256
optim: {base_lr: 5.0e-5, betas: [0.9, 0.95], warmup_epochs: 5}
