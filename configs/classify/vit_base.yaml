# The MAE paper's fine-tuning of ViT-B. Give --init.
# Published: 83.6% top-1 on ImageNet-1k.
backbone: vit_base_patch16_224
image_size: 224
pool: avg
drop_path: 0.1
crop: {min_scale: 0.08}
augment: {operations: 2, magnitude: 9, mixup: 0.8, cutmix: 1.0, erase: 0.25}
label_smoothing: 0.1
epochs: 100
batch_size: 1024
optim: {base_lr: 5.0e-4, layer_decay: 0.65, warmup_epochs: 5, min_lr: 1.0e-6}
