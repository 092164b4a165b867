extends: mpa-published
val_size: 1024x2048
augment: {size: 1080x1080}
target_augment: {size: 512x1024}
loss: {class_weights: null}
