# Swin from scratch (Liu et al., 2021). Published: 83.5%. Not run to the end by us.
config: swin_tiny
backbone: swin_base_patch4_window7_224
drop_path: 0.5
