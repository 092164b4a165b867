# On the pinhole images. The plus models were trained with loss.name=cross_entropy.
extends: trans4pass-cityscapes
classes: stanford
epochs: 40
batch_size: 1
augment: {size: 1080x1080}
