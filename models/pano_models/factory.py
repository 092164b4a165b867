"""`create_model`: a network of the catalogue, with random weights or a pretrained encoder."""

import os
from typing import Any

from pano_models import catalogue
from pano_models.networks.segmenter import Segmenter
from pano_models.weights import encoders


def create_model(
    name: str,
    num_classes: int = 19,
    *,
    pretrained_encoder: bool | str | os.PathLike[str] = False,
    **options: Any,
) -> Segmenter:
    """Build a network of `list_models()` with random weights.

    Args:
        pretrained_encoder: start the encoder from ImageNet weights. True downloads the usual ones
            from the Hugging Face hub; or give another hub name, a folder or a file.
        options: `depth` (danet: 50, 101; fanet: 34, 18), `stride` (danet: 16, 8), `width`
            (nano: 32, 4), `aux` (danet, fanet, erfnet: whether it has the auxiliary head) and
            `averaged` (fanet: whether its attention suits every size; choose it for a new model).
            A registered network takes its own.
    """
    model = catalogue.build(name, num_classes, options)
    if pretrained_encoder is not False:
        encoders.load_encoder(model, None if pretrained_encoder is True else pretrained_encoder)
    return model
