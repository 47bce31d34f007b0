# mae/tiny32 on a short schedule, for classify/tiny32_fast. Measured on CIFAR-10: docs/performance.md.
config: tiny32
epochs: 5
batch_size: 128
optim: {lr: 5.0e-3, weight_decay: 0.05, warmup_epochs: 0.25}
