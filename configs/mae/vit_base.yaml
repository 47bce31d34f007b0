# The MAE paper (He et al., 2021); its result needs --epochs 1600.
# Published: 83.6% top-1 on ImageNet-1k after fine-tuning.
backbone: vit_base_patch16_224
image_size: 224
mask_ratio: 0.75
decoder: {kind: self, width: 512, depth: 8, heads: 16}
crop: {min_scale: 0.2}
epochs: 800
batch_size: 4096
optim: {name: adamw, base_lr: 1.5e-4, betas: [0.9, 0.95], weight_decay: 0.05, warmup_epochs: 40}
