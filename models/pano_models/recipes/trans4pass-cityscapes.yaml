# Trans4PASS as published, on four GPUs. The other trans4pass recipes extend this one.
model: trans4pass_tiny
pretrained: true
classes: cityscapes
epochs: 200
batch_size: 4
augment: {size: 512x512, scale: [0.5, 2], flip: 0.5, blur: 0.1, blur_radius: 0.1}
optimiser: {name: adamw, lr: 5.0e-5, head_factor: 10, weight_decay: 1.0e-4}
loss: {name: focal}
