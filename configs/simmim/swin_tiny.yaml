# The paper's Swin-B settings on a smaller Swin. No result measured.
config: swin_base
backbone: swin_tiny_patch4_window7_224
