# vit_large with small images first and Muon.
config: vit_large
early_sizes: [96, 160, 192]
optim: {name: muon}
