# swin_tiny at 128 px with window 4 and HOG targets. Fine-tune it at full size as usual.
# Measured speed, with pixel targets: 2.6x transformers.
config: swin_tiny
image_size: 128
window_size: 4
hog: 0.8
