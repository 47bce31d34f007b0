# `published` for a DINOv2 student, at a lower rate.
config: published
optim: {lr: 4.0e-5, head_scale: 25}
