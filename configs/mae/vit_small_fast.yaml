# ViT-S with CrossMAE's decoder (Fu et al., 2024), which predicts a quarter of the patches, and a batch that suits
# tens of thousands of images. No accuracy measured: we have no ImageNet result of our own.
config: vit_small
decoder: {kind: cross}
predict_ratio: 0.25
epochs: 400
batch_size: 512
optim: {warmup_epochs: 20}
