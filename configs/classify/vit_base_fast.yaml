# vit_base with progressive resolution (Wang et al., 2024) and Muon; give --init.
# Measured: each lever at 32 px on CIFAR-10 (docs/performance.md). Not measured: this recipe's speed or accuracy.
# We have no ImageNet result of our own.
config: vit_base
early_sizes: [96, 160, 192]
optim: {name: muon}
