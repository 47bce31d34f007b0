# The SimMIM paper (Xie et al., 2021), for classify/swin_base_simmim.
# Published: 84.0% top-1 on ImageNet-1k after fine-tuning.
backbone: swin_base_patch4_window7_224
image_size: 192
window_size: 6
mask_ratio: 0.6
crop: {min_scale: 0.67}
epochs: 800
batch_size: 2048
optim: {base_lr: 5.0e-5, schedule: step, warmup_epochs: 10, clip: 5.0}
