# The paper's settings on ViT-S, with a decoder scaled down to match. The paper has no such model; no result measured.
config: vit_base
backbone: vit_small_patch16_224
decoder: {width: 256, depth: 4, heads: 8}
