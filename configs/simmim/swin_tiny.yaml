# The paper's settings on Swin-T.
config: swin_base
backbone: swin_tiny_patch4_window7_224
