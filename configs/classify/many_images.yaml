# Fine-tunes --init on 10,000 labelled images or more.
config: few_images
crop: {min_scale: 0.25}
augment: {magnitude: 9, erase: 0.25}
epochs: 30
batch_size: 256
optim: {lr: 1.0e-3, head_scale: 1}
