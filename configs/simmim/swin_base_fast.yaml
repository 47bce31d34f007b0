# Pretrains at 128 px with window 4; fine-tune at full size as usual. FastMIM found no loss at this size, but with HOG
# targets where ours are pixels. We have measured speed only.
config: swin_base
image_size: 128
window_size: 4
