precision: fp32
workers: null
threads: 1
seed: 0
optim:
  name: lars
  lr: 0.5
  base_lr: 0.00015
  weight_decay: 0.05
  betas:
  - 0.9
  - 0.999
  warmup_epochs: 5.0
  schedule: cosine
  min_lr: 0.0
  layer_decay: 1.0
  head_scale: 1.0
  clip: null
  muon_momentum: 0.95
ema: null
log_every: 1
save_every: 2
save_minutes: 10.0
keep_checkpoints: 3
tracker: null
gpu:
  nvjpeg: false
  copy_stream: false
  graphs: false
data: images
val: null
out: run
backbone: vit_tiny_patch16_224
backbone_args:
  embed_dim: 8
  depth: 1
  num_heads: 1
init: null
image_size: 8
patch_size: 4
window_size: null
drop_path: 0.0
skip_dropped_paths: false
epochs: null
steps: 4
batch_size: 8
device_batch_size: null
early_sizes: []
activation_checkpointing: false
compile: null
validate_every: 4
max_unreadable: null
crop:
  min_scale: 0.8
  max_aspect: 1.2
  flip: false
source:
  image_field: null
  label_field: null
  label_separator: null
  class_names: null
  cache_gb: 50.0
  open_shards: null
val_share: 0.1
label_smoothing: 0.1
balance: false
multi_label: false
augment:
  operations: 0
  magnitude: 9.0
  erase: 0.0
  mixup: 0.0
  cutmix: 0.0
  repeats: 1
pool: null
freeze_backbone: false
