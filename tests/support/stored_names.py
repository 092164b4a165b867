"""A digest of the names and shapes of each network's tensors."""

import hashlib

import torch

from pano_models import create_model

_VARIANTS = [
    *(
        (name, {})
        for name in ("trans4pass_small", "trans4pass_plus_tiny", "fanet", "erfnet", "enet")
    ),
    *((f"segformer_b{size}", {}) for size in (0, 5)),
    ("danet", {"depth": 101}),
]


def fingerprints():
    def digest(model):
        shapes = sorted((key, tuple(value.shape)) for key, value in model.state_dict().items())
        return hashlib.sha256(repr(shapes).encode()).hexdigest()[:16]

    with torch.device("meta"):
        return {name: digest(create_model(name, **options)) for name, options in _VARIANTS}
