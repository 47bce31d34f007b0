# The linear probe of He et al., 2021; give --init. Published: 67.8% for ViT-B. Not run to the end by us.
# `maekit probe` answers the same question in minutes, as it computes features once.
freeze_backbone: true
pool: token
crop: {min_scale: 0.08}
epochs: 90
batch_size: 16384
optim: {name: lars, base_lr: 0.1, weight_decay: 0.0, warmup_epochs: 10}
