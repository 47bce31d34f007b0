# swin_base at 128 px with window 4 and HOG targets. Fine-tune it at full size as usual.
config: swin_base
image_size: 128
window_size: 4
hog: 0.8
