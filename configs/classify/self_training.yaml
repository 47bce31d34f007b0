# `published` with --unlabeled. An epoch is one pass over the unlabelled images.
config: published
crop: {min_scale: 0.5}
augment: {operations: 2, magnitude: 7}
ema: 0.98
epochs: 5
batch_size: 32
optim: {lr: 1.0e-4, head_scale: 10, warmup_epochs: 0.5}
