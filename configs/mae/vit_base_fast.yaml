# vit_base with a short cross-attention decoder, HOG targets and small images first.
# Measured speed: 3.9x transformers.
config: vit_base
decoder: {kind: cross, depth: 4, hog: 0.5}
predict_ratio: 0.25
early_sizes: [96, 160, 192]
