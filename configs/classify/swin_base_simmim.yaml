# The SimMIM paper's fine-tuning. Give --init.
# Published: 84.0% top-1 on ImageNet-1k.
config: swin_tiny
backbone: swin_base_patch4_window7_224
drop_path: 0.1
epochs: 100
batch_size: 2048
optim: {base_lr: 6.25e-4, layer_decay: 0.8, min_lr: 1.0e-6}
