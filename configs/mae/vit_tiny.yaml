# The paper's settings on ViT-Ti, with a smaller decoder.
config: vit_base
backbone: vit_tiny_patch16_224
decoder: {width: 128, depth: 4, heads: 4}
