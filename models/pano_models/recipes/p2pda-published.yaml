# P2PDA's settings for Cityscapes to DensePASS. Its paper gives no length for the later stages.
steps: 240000
batch_size: 2
val_size: 400x2048
augment: {size: 720x1280, flip: 0.5, shift: 2}
target_augment: {size: 400x2048, flip: 0.5, shift: 2}
optimiser: {name: sgd, lr: 1.0e-5, weight_decay: 5.0e-4}
loss:
  aux: 0.1
  class_weights: [2.8149, 6.9850, 3.7890, 9.9428, 9.7702, 9.5111, 10.3114, 10.0265, 4.6323, 9.5608,
    7.8698, 9.5169, 10.3737, 6.6616, 10.2605, 10.2879, 10.2898, 10.4054, 10.1381]
discriminators: {lr: 4.0e-6, stage_lrs: {confidence: 4.0e-9}}
stages:
  alignment: {share: 10, methods: [source, sdam, adam, rcdam]}
  confidence: {methods: [source, sdam, adam, rcdam, fcdam], optimiser: {lr: 1.0e-8}}
  self-training: {methods: [self-training], optimiser: {lr: 1.0e-8}}
