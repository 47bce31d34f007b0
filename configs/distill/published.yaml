# A student that starts from published weights, for a short run. The teacher runs once on each image.
init: timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k
teacher_once: true
distill_token: false
loss: soft
alpha: 0.85
unlabeled_share: 0.875
crop: {min_scale: 0.5}
freeze_norms: true
epochs: 8
batch_size: 32
optim: {lr: 1.0e-4, head_scale: 10, warmup_epochs: 0.5, clip: 1.0}
