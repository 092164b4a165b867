# Fine-tunes trained weights (--weights) to your own classes (--class-map).
model: enet
epochs: 100
batch_size: 8
val_size: 360x640
augment:
  size: 360x640
  resize: 360x640
  scale: [1, 1.25]
  flip: 0.5
  blur: 0.25
  noise: 0.25
  skew: 0.5
  gamma: 0.5
optimiser: {name: adam, lr: 5.0e-6, weight_decay: 2.0e-4, schedule: plateau}
loss: {class_weights: data, weight_offset: 1.02}
