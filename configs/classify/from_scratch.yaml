# A ResNet-18 for photos, without --init. Trained weights nearly always do better.
backbone: resnet18
crop: {min_scale: 0.35}
augment: {operations: 2, magnitude: 7}
label_smoothing: 0.1
epochs: 100
folds: 3
batch_size: 64
optim: {lr: 5.0e-4, warmup_epochs: 5, clip: 1.0}  # gentle enough for a ViT or Swin as --backbone
