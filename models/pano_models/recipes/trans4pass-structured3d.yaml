extends: trans4pass-cityscapes
classes: indoor
epochs: 40
