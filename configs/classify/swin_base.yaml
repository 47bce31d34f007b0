# Swin-B from scratch (Liu et al., 2021).
# Published: 83.5% top-1 on ImageNet-1k.
config: swin_tiny
backbone: swin_base_patch4_window7_224
drop_path: 0.5
