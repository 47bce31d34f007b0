# With --teacher: a ViT of 1.2 M parameters learns a frozen encoder's features.
config: tiny32_fast
image_size: 64
patch_size: 8
mask_ratio: 0.6
predict_ratio: 0.125
crop: {min_scale: 0.5}
epochs: 20
batch_size: 64
optim: {lr: 3.0e-3}
