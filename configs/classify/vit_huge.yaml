# Fine-tuning after MAE (He et al., 2021); give --init. Published: 86.9%. Not run to the end by us.
config: vit_large
backbone: vit_huge_patch14_224
drop_path: 0.3
