# Fine-tuning after MAE (He et al., 2021); give --init. Published: 85.9%. Not run to the end by us.
config: vit_base
backbone: vit_large_patch16_224
drop_path: 0.2
epochs: 50
optim: {base_lr: 1.0e-3, layer_decay: 0.75}
