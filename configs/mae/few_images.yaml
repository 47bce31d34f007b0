# For under 20,000 photos: a small model, image and batch, so that there are enough steps.
config: vit_tiny
image_size: 128
decoder: {kind: cross, depth: 1, hog: 0.8}
predict_ratio: 0.25
local_start: true
crop: {min_scale: 0.5}
epochs: 100
batch_size: 64
optim: {lr: 1.0e-3, schedule: linear, warmup_epochs: 5}
