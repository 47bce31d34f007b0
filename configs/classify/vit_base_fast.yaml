# vit_base with small images first and Muon, for ViT-B or ViT-S.
config: vit_base
early_sizes: [96, 160, 192]
optim: {name: muon}
