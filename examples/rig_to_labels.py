"""From a rig's frames to a labelled panorama. Put in your own rig.json, frames and weights."""

import numpy as np
from PIL import Image

import pano_models
from pano_kernels.geometry import Camera, Cylinder, Rig
from pano_models import demo
from pano_models.street import Street, render

# Rig.load("rig.json") reads a calibration. This rig has four fisheyes, and looks all round.
yaws = {"front": 0, "right": 90, "back": 180, "left": -90}
rig = Rig(
    Camera.from_fov(256, 160, 120, model="fisheye", yaw_deg=yaw, name=name)
    for name, yaw in yaws.items()
)
predictor = pano_models.Predictor(demo.WEIGHTS, rig, size=(112, 704))


def frames_of(street: Street) -> dict[str, np.ndarray]:
    """uint8 RGB [H, W, 3], as cameras give them."""
    return {each.name: render(street, each)[0].permute(1, 2, 0).numpy() for each in rig.cameras}


street = Street(seed=1)
labels = predictor(frames_of(street))  # For a recording or live cameras, use predictor.stream.

Image.fromarray(labels).save("labels.png")
truth = render(street, Cylinder(width=704, height=112))[1].numpy()
print(f"{(labels == truth).mean():.0%} of the labels are right")
