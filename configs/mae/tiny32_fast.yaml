# tiny32 on a short schedule.
# Measured on CIFAR-10: 73.5% after classify/tiny32_fast.
config: tiny32
local_start: true
mask_ratio: 0.8
predict_ratio: 0.19
crop: {min_scale: 0.8}
epochs: 5.5
batch_size: 128
optim: {lr: 5.0e-3, schedule: linear, muon_momentum: 0.9, weight_decay: 0.05, warmup_epochs: 0.3}
compile: false  # with 13 tokens it gains nothing
