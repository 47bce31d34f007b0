# The MAE paper's linear probe. Give --init. maekit probe is far quicker.
# Published: 67.8% top-1 on ImageNet-1k.
freeze_backbone: true
pool: token
crop: {min_scale: 0.08}
epochs: 90
batch_size: 16384
optim: {name: lars, base_lr: 0.1, weight_decay: 0.0, warmup_epochs: 10}
