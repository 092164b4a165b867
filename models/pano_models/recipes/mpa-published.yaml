# Trans4PASS's settings for Cityscapes to DensePASS. Without mpa in --modules, it is their SSL.
steps: 18000
val_size: 400x2048
augment: {size: 512x1024}
target_augment: {size: 400x2048}
optimiser: {name: sgd}
loss:
  class_weights: [2.8149, 6.9850, 3.7890, 9.9428, 9.7702, 9.5111, 10.3114, 10.0265, 4.6323, 9.5608,
    7.8698, 9.5169, 10.3737, 6.6616, 10.2605, 10.2879, 10.2898, 10.4054, 10.1381]
discriminators: {lr: 1.0e-4, spectral_norm: false, fresh_each_stage: true}
stages:
  warm-up:
    share: 8
    batch_size: 4
    methods: [source, sdam]
    optimiser: {lr: 2.5e-4, weight_decay: 1.0e-5, stop_at: 0.8}
  prototypes:
    share: 10
    batch_size: 2
    methods: [source, sdam, pseudo-labels, mpa]
    optimiser: {lr: 2.5e-6, weight_decay: 5.0e-4, stop_at: 0.1}
