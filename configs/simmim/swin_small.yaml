# The paper's settings on Swin-S.
config: swin_base
backbone: swin_small_patch4_window7_224
