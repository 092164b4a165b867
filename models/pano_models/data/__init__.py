"""Labelled and unlabelled images in their datasets' own layouts. See docs/training.md."""

from pano_models.data.dataset import Dataset, open_dataset

__all__ = ["Dataset", "open_dataset"]
