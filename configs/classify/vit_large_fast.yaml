# vit_large with the levers of vit_base_fast; give --init. Measured: each lever at 32 px on CIFAR-10. Not measured:
# this recipe's speed or accuracy. We have no ImageNet result of our own.
config: vit_large
early_sizes: [96, 160, 192]
optim: {name: muon}
