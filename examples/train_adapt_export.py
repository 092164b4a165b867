"""Trains on pinhole images, adapts to panoramas, and exports. Needs the train and export extras.

The sizes are tiny, so that it takes about a minute. It writes into the current folder.
"""

from pathlib import Path

import torch

from pano_kernels.export import to_onnx
from pano_models import load_model, street
from pano_models.adaptation import adapt
from pano_models.data import open_dataset
from pano_models.deployment import Exported, Pipeline
from pano_models.evaluation import evaluate
from pano_models.training import train

if not Path("street").exists():
    street.write(Path("street"), scenes=24, height=32)
train("trained", model="nano", data="street/pinhole", steps=120)
adapt(
    "adapted",
    "mpa",
    weights="trained/model.safetensors",
    data="street/pinhole",
    target="street/panorama",
    steps=30,
)

pipeline = Pipeline(load_model("adapted/model.safetensors"))  # from a uint8 image to labels
image = torch.randint(256, (1, 32, 160, 3), dtype=torch.uint8)
to_onnx(pipeline, (image,), "model.onnx", "gtx1080ti", output_names=["labels", None])

accuracy = evaluate(Exported("model.onnx"), open_dataset("street/panorama", "val")).whole[
    "pixel_accuracy"
]
print(f"{accuracy:.0f}% of the labels are right")
