# A ResNet of 0.9 M parameters from scratch, on small images.
backbone: resnet18
backbone_args: {layers: [1, 1, 1, 1], channels: [64, 128, 128, 128], global_pool: max, zero_init_last: false}
image_size: 48
crop: {min_scale: 0.6}
augment: {operations: 1, magnitude: 4}
label_smoothing: 0.2
epochs: 30
folds: 3
batch_size: 128
optim: {name: muon, muon_convolutions: true, muon_momentum: 0.8, lr: 6.0e-3, schedule: linear, weight_decay: 0.2, warmup_epochs: 1}
