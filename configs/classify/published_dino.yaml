# `published` for DINOv2, whose features a higher rate destroys.
config: published
optim: {lr: 2.0e-5, head_scale: 50}
