# Fine-tunes published weights on under 10,000 labelled images.
crop: {min_scale: 0.6}
label_smoothing: 0.1
freeze_norms: true
epochs: 10
folds: 4
batch_size: 16
optim: {lr: 5.0e-5, head_scale: 20, warmup_epochs: 1, clip: 1.0}
