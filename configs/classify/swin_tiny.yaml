# Swin-T from scratch (Liu et al., 2021).
# Published: 81.2% top-1 on ImageNet-1k.
backbone: swin_tiny_patch4_window7_224
image_size: 224
window_size: 7
drop_path: 0.2
crop: {min_scale: 0.08}
augment: {operations: 2, magnitude: 9, mixup: 0.8, cutmix: 1.0, erase: 0.25}
label_smoothing: 0.1
epochs: 300
batch_size: 1024
optim: {base_lr: 2.5e-4, warmup_epochs: 20, min_lr: 1.0e-5, clip: 5.0}
