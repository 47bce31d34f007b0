# DeiT-B with a RegNetY-16GF as --teacher (Touvron et al., 2020).
# Published: 83.4% top-1 on ImageNet-1k.
backbone: deit_base_patch16_224
image_size: 224
drop_path: 0.1
crop: {min_scale: 0.08}
augment: {operations: 2, magnitude: 9, mixup: 0.8, cutmix: 1.0, erase: 0.25, repeats: 3}
label_smoothing: 0.1
epochs: 300
batch_size: 1024
optim: {base_lr: 2.5e-4, warmup_epochs: 5, min_lr: 1.0e-5}
loss: hard
alpha: 0.5
