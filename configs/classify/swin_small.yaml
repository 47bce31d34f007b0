# Swin-S from scratch (Liu et al., 2021).
# Published: 83.2% top-1 on ImageNet-1k.
config: swin_tiny
backbone: swin_small_patch4_window7_224
drop_path: 0.3
