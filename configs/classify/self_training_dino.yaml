# `self_training` at the rate of `published_dino`.
config: self_training
optim: {lr: 2.0e-5, head_scale: 50}
