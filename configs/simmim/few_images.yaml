# For under 100,000 photos: a small batch, so that there are enough steps.
config: swin_tiny_fast
epochs: 200
batch_size: 64
optim: {lr: 2.0e-4, schedule: cosine}
