# deit_base with Muon, and each of the teacher's outputs used three times (Shen and Xing, 2022).
# For ImageNet-1k the cache takes 11 GB. Measured: each lever at 32 px on CIFAR-10 (docs/performance.md).
# Not measured: this recipe's speed or accuracy. We have no ImageNet result of our own.
config: deit_base
optim: {name: muon}
cache: {views: 100}
