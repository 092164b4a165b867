# P2PDA for short runs: rates that move the weights in hundreds of steps, and narrower helpers.
steps: 300
batch_size: 4
augment: {scale: [0.75, 1.5], flip: 0.5}
target_augment: {scale: [1, 1], flip: 0.5}
optimiser: {name: adamw, lr: 3.0e-4, weight_decay: 0.01, warm_up: 0.05}
loss: {class_weights: data, aux: 0.4}
discriminators: {lr: 3.0e-4, width: 16}
factors: {main_with_rcdam: 1, adam: 0.002, fcdam: 0.01, self_training: 0.2}
region_width: 64
stages:
  alignment: {share: 2, methods: [source, sdam, adam, rcdam]}
  confidence: {methods: [source, sdam, adam, rcdam, fcdam]}
  self-training: {share: 2, methods: [source, self-training]}
