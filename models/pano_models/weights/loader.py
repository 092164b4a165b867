"""One way in for every kind of weights."""

import os
from typing import Any

from pano_models.networks.segmenter import METADATA_KEY, Segmenter
from pano_models.weights import own_format, published, reader


def load_model(path: str | os.PathLike[str], **options: Any) -> Segmenter:
    """Load a network in evaluation mode, on the CPU, or raise ValueError if anything does not fit.

    `path` is a file of `save_model`, a published checkpoint, or a Hugging Face SegFormer's folder
    or "owner/name". `options` say what a checkpoint cannot, which is DANet's `stride=8`.
    """
    with reader.naming(path):
        stored = reader.read(path)
        load = own_format.load if METADATA_KEY in stored.metadata else published.load
        return load(stored, options).eval()
