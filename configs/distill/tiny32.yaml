# The model and schedule of classify/tiny32_plain, so that the teacher is all that differs.
backbone: vit_tiny_patch16_224
backbone_args: {embed_dim: 128, depth: 6, num_heads: 4, global_pool: avg}
image_size: 32
patch_size: 4
distill_token: false
loss: soft
crop: {min_scale: 0.6}
label_smoothing: 0.1
epochs: 10
batch_size: 128
optim: {name: muon, lr: 2.0e-3, warmup_epochs: 1}
