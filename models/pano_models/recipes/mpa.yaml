# Trans4PASS's adaptation for short runs.
steps: 300
batch_size: 4
augment: {scale: [0.75, 1.5], flip: 0.5}
target_augment: {scale: [0.8, 1.6], flip: 0.5}
optimiser: {name: adamw, lr: 3.0e-4, weight_decay: 0.01, warm_up: 0.05}
loss: {class_weights: data, aux: 0.4}
discriminators: {lr: 3.0e-4, width: 16, fresh_each_stage: true}
factors: {mpa: 0.01}
pseudo_label_scales: [1, 1.5, 2]
prototype_every: 10
prototype_momentum: 0.9
stages:
  warm-up: {methods: [source, sdam]}
  prototypes: {share: 4, methods: [source, sdam, pseudo-labels, mpa]}
