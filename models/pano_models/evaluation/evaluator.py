"""Runs a model over a dataset, one whole image at a time."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from pano_kernels.nn.units import resize
from pano_models.data import Dataset
from pano_models.data.class_maps import place_among
from pano_models.evaluation import scores
from pano_models.io import coverage, images
from pano_models.labels import VOID, are_numbered
from pano_models.networks.segmenter import Segmenter, check_finite
from pano_models.progress import track


@dataclass(frozen=True)
class Protocol:
    size: tuple[int, int] | None = None  # images are resized bicubically, and labels to the nearest
    scales: Sequence[float] = (1.0,)  # logits are averaged over these...
    flip: bool = False  # ...and their mirror images
    wrap: bool = False
    direction_offset: float = 0.0  # a share of the width; 1/16 centres a direction on the middle
    max_pixels: int | None = None  # an image that is larger at any scale is refused

    def __post_init__(self) -> None:
        if not self.scales or not all(0 < each <= 8 for each in self.scales):
            raise ValueError(f"scales must be above 0 and at most 8, got {self.scales}")

    def check(self, size: tuple[int, int]) -> None:
        height, width = (int(side * max(1, *self.scales)) for side in size)
        if self.max_pixels is not None and height * width > self.max_pixels:
            raise ValueError(
                f"an image would be scored at {height}x{width}, which is past --max-pixels "
                f"{self.max_pixels}; give a smaller --size, or raise that if there is the memory"
            )


@contextlib.contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Afterwards each part has the mode that it had, so a frozen one stays frozen."""
    modes = [(part, part.training) for part in model.modules()]
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        model.train(modes[0][1])
        for part, mode in modes:
            part.training = mode


def whole_images(
    model: Segmenter,
    data: Dataset,
    size: tuple[int, int] | None,
    indices: Sequence[int],
    description: str,
    check: Callable[[tuple[int, int]], None] = lambda size: None,
) -> Iterator[tuple[Tensor, Tensor]]:
    """The model's input [1, 3, H, W] and the labels [1, H, W], on its device.

    An unlabelled image's are 0, and void where no camera saw.
    """
    device = model.device
    for index in track(indices, description):
        image, labels = data.read(index)
        check(size or (image.height, image.width))
        if labels is None:
            labels = np.where(coverage.of(image), 0, VOID).astype(np.uint8)
        if size:
            image = image.resize(size[::-1], Image.Resampling.BICUBIC)
            labels = np.asarray(
                Image.fromarray(labels).resize(size[::-1], Image.Resampling.NEAREST)
            )
        x = model.preprocessing(images.as_batch(image).to(device))
        yield x, torch.tensor(labels, device=device)[None].long()


def mean_logits(model: Segmenter, x: Tensor, protocol: Protocol) -> Tensor:
    """At the size of `x`."""
    total, size = torch.zeros((), device=x.device), (x.shape[2], x.shape[3])
    for scale in protocol.scales:
        scaled = resize(x, [max(1, int(side * scale)) for side in size])
        total = total + model.logits(scaled, size, wrap=protocol.wrap)
        if protocol.flip:
            total = total + model.logits(scaled.flip(3), size, wrap=protocol.wrap).flip(3)
    check_finite(total)
    return total / (len(protocol.scales) * (1 + protocol.flip))


def _matched(model: Segmenter, data: Dataset) -> tuple[tuple[str, ...], list[int | None]]:
    """The classes to score, and the place among them of each of the model's."""
    if not data.classes:
        raise ValueError("the images to score have no labels")
    own, count = model.classes.names, len(data.classes) - len(data.lacking)
    if are_numbered(own) or are_numbered(data.classes):
        # A folder's last ids may occur in no image.
        if count > len(own) or (count < len(own) and not are_numbered(data.classes)):
            raise ValueError(f"the model has {len(own)} classes, and the data {count}")
        return data.classes if count == len(own) else own, [*range(len(own))]
    if data.classes[: len(own)] == own:
        return data.classes, [*range(len(own))]
    places = [place_among(data.classes, name) for name in own]
    if set(places) == {None}:
        raise ValueError(
            f"the model's classes are {', '.join(own)}, and the data's {', '.join(data.classes)}; "
            "rename them in a class map"
        )
    return data.classes, places


def evaluate(
    model: Segmenter,
    data: Dataset,
    protocol: Protocol | None = None,
    indices: Sequence[int] | None = None,
) -> scores.Scores:
    """Scores the data's classes, which are matched with the model's by name.

    A pixel of a class that the model lacks is a miss.
    """
    protocol, (names, places) = protocol or Protocol(), _matched(model, data)
    classes, lookup = len(names), torch.full([VOID + 1], VOID)
    lookup[: len(places)] = torch.tensor([VOID if each is None else each for each in places])
    lookup = lookup.to(model.device)
    confusion = torch.zeros(scores.DIRECTIONS, classes, classes + 1, dtype=torch.int64)
    with eval_mode(model):
        chosen = range(len(data)) if indices is None else indices
        for x, labels in whole_images(
            model, data, protocol.size, chosen, "Evaluating", protocol.check
        ):
            if tuple(protocol.scales) == (1,) and not protocol.flip:
                predicted = model.predict(x, wrap=protocol.wrap)
            else:
                predicted = model.as_labels(mean_logits(model, x, protocol).max(1).indices)
            confusion += scores.count(
                lookup[predicted], labels, classes, protocol.direction_offset
            ).cpu()
    lacking = [name for index, name in enumerate(names) if index not in places]
    return scores.Scores(confusion, names, lacking)
