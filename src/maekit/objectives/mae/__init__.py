"""The masked autoencoder: its model and loss, decoders, targets and starting weights."""
