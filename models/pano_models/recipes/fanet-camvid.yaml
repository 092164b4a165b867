# FANet-34 from ImageNet weights, sized for two CPU cores.
extends: default
model: fanet
pretrained: true
steps: 400
augment: {size: 360x480}
optimiser: {head_factor: 2}
