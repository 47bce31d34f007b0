# A linear probe of --init, on cached features. With --epochs, the head then goes on learning from random crops.
config: frozen
probe_start: true
epochs: 0
folds: 10
