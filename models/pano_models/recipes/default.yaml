# For short runs of any network. Crops keep the images' own scale, at which they are later scored.
batch_size: 8
augment: {scale: [0.75, 1.5], flip: 0.5}
optimiser: {name: adamw, lr: 1.0e-3, weight_decay: 0.01, warm_up: 0.05}
loss: {class_weights: data}
