# For under 20,000 photos: a small model and batch, so that there are enough steps.
config: vit_tiny
decoder: {kind: cross, depth: 2}
predict_ratio: 0.25
epochs: 200
batch_size: 64
optim: {name: muon, lr: 1.0e-3, warmup_epochs: 10}
