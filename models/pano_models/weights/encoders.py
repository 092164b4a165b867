"""Starts an encoder from ImageNet weights."""

import os
import re

import torch

from pano_models.networks import mit
from pano_models.networks.resnet import ResNet
from pano_models.networks.segmenter import IMAGENET, Segmenter
from pano_models.networks.trans4pass import Trans4PASS
from pano_models.weights import hugging_face, key_mappings, reader
from pano_models.weights.translation import load_strictly, translate


def _load_resnet(encoder: ResNet, stored: reader.Stored) -> None:
    state = translate(stored.state, key_mappings.RESNET)
    shortcut, optional = "stages.0.0.shortcut", "(?!)"
    # FANet's first stage halves the size, where ImageNet's has the identity.
    if encoder.depth < 50:
        state.setdefault(f"{shortcut}.0.weight", torch.eye(64))
        optional = re.escape(f"{shortcut}.1.")
    load_strictly(encoder, state, f"ResNet-{encoder.depth}", optional)


def _load_mit(encoder: mit.MixTransformer, stored: reader.Stored, deformable: bool) -> None:
    mapping = key_mappings.MIT
    if any("patch_embeddings" in key for key in stored.state):
        hugging_face.check_config(stored)
        mapping = [(r"^decode_head\.", None), *key_mappings.HUGGING_FACE_MIT, (r"^segformer\.", "")]
    state = translate(
        stored.state, [*mapping, *(key_mappings.DEFORMABLE_STEM if deformable else ())]
    )
    load_strictly(encoder, state, "this model's MiT encoder", r"embed\.predictor")


def load_encoder(model: Segmenter, source: str | os.PathLike[str] | None) -> None:
    """From timm's or torchvision's ResNet, or the hub's or its authors' MiT; None for the usual."""
    encoder = getattr(model, "encoder", None)
    if isinstance(encoder, ResNet):
        usual = f"timm/resnet{encoder.depth}.a1_in1k"
    elif isinstance(encoder, mit.MixTransformer):
        usual = "nvidia/mit-" + next(
            name for name, size in mit.SIZES.items() if size == encoder.size
        )
    else:
        raise ValueError(f"{type(model).__name__} has no pretrained encoder")
    with reader.naming(source or usual):
        stored = reader.read(source or usual, from_hub=source is None)
        if isinstance(encoder, ResNet):
            _load_resnet(encoder, stored)
        else:
            _load_mit(encoder, stored, isinstance(model, Trans4PASS))
    model.preprocessing = IMAGENET
