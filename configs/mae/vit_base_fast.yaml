# vit_base with less work per image: a short cross-attention decoder that predicts a quarter of the patches (Fu et al.,
# 2024), HOG targets beside the pixels (Wei et al., 2022) and progressive resolution (Wang et al., 2024).
# Measured: its speed, and each lever at 32 px on CIFAR-10 (docs/performance.md). Each lever has published ImageNet
# results, but their combination has none, and we have no ImageNet result of our own.
config: vit_base
decoder: {kind: cross, depth: 4, hog: 0.5}
predict_ratio: 0.25
early_sizes: [96, 160, 192]
