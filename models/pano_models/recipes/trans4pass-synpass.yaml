# The small models were trained at 5e-5.
extends: trans4pass-cityscapes
classes: synpass
optimiser: {lr: 1.0e-4}
loss: {name: cross_entropy}
