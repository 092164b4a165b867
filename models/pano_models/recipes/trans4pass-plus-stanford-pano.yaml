extends: trans4pass-stanford
model: trans4pass_plus_small
epochs: 100
batch_size: 4
val_size: 1024x2048
augment: {resize: 1080x2160}
optimiser: {lr: 1.0e-4}
loss: {name: cross_entropy}
