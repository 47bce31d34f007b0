# A linear probe of --init, on cached features. With --epochs, it is the recipe `frozen`.
config: frozen
epochs: 0
folds: 3
