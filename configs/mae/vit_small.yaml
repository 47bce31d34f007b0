# The paper's settings on ViT-S, with a smaller decoder.
config: vit_base
backbone: vit_small_patch16_224
decoder: {width: 256, depth: 4, heads: 8}
