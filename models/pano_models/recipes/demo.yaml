# The weights of `pano demo`, from the images of `pano street --out street --height 96 --scenes 240`.
extends: default
model: nano
data: [street/pinhole, street/panorama]
steps: 2500
augment: {size: 96x144, scale: [0.85, 1.8]}
optimiser: {lr: 4.0e-3}
