"""The interface that every network shares."""

import contextlib
import dataclasses
import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

import pano_kernels as pk
from pano_kernels.nn.units import resize
from pano_kernels.ops._core.tensors import memory_format
from pano_models.labels import VOID, Classes
from pano_models.networks import registry
from pano_models.networks.options import snapshot

METADATA_KEY = "pano_kernels"
DESCRIPTION_VERSION = 1  # of weights files and exported ones alike


@dataclass(frozen=True)
class Preprocessing:
    """A network's input is (RGB / 255 − mean) / std."""

    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)

    def __post_init__(self) -> None:
        finite = all(math.isfinite(each) for each in (*self.mean, *self.std))
        if not (len(self.mean) == len(self.std) == 3 and finite and min(self.std) > 0):
            raise ValueError(f"preprocessing needs three means and three positive stds, got {self}")

    def __call__(self, images: Tensor) -> Tensor:
        """uint8 RGB [B, 3, H, W] to a network's float32 input."""
        if images.dtype != torch.uint8:
            raise TypeError(f"preprocessing takes uint8 images, got {images.dtype}")
        return self.normalise(images)

    def normalise(self, images: Tensor) -> Tensor:
        """The same for any values from 0 to 255."""
        mean, std = self._tensors(images)
        return (images / 255).sub_(mean).div_(std)

    def undo(self, x: Tensor) -> Tensor:
        """Back to uint8."""
        mean, std = self._tensors(x)
        return (255 * (x * std + mean)).round_().clamp_(0, 255).byte()

    def _tensors(self, like: Tensor) -> Tensor:
        return torch.tensor([self.mean, self.std], device=like.device)[..., None, None]


IMAGENET = Preprocessing((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class Heads(NamedTuple):
    """A network's logits and feature maps, each at its own size, for training and adaptation."""

    main: Tensor  # logits
    aux: Tensor | None  # second logits, if asked for and the network has them
    feature: Tensor  # what feature-level adaptation aligns
    backbone: Tensor  # the encoder's last stage


class Coarse(NamedTuple):
    """Logits that have yet to be resized."""

    logits: Tensor
    size: tuple[int, int]  # to which they go
    columns: slice  # of that size, which are the image's


def wrap_margin(width: int) -> int:
    """An eighth, in whole strides of any network, so that its grid stays where it was."""
    return min(width, 64 * math.ceil(width / 8 / 64))


def check_finite(logits: Tensor) -> None:
    """NaN would pass for class 0. Only −∞ is a logit, which masks its class out."""
    recording = torch.compiler.is_compiling() or (
        logits.is_cuda and torch.cuda.is_current_stream_capturing()
    )
    if not (recording or logits.is_meta or not logits.numel() or logits.amax() < math.inf):
        raise ValueError(
            "the network's logits are not finite: its weights or its input are damaged, or it "
            "overflows in this precision"
        )


class Segmenter(nn.Module):
    """A segmentation network. A subclass supplies `run`, and inherits the rest."""

    align_corners = True
    preprocessing = Preprocessing()
    smallest_side = 1  # a smaller image is enlarged first
    _architecture: registry.Architecture | None = None
    _arguments: tuple[list[Any], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Notes the arguments, so that a registered class can be saved however it was built."""
        model = super().__new__(cls)
        keywords = {key: snapshot(value) for key, value in kwargs.items()}
        vars(model)["_arguments"] = list(map(snapshot, args)), keywords
        return model

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.classes = Classes.numbered(num_classes)

    @property
    def device(self) -> torch.device:
        return next(itertools.chain(self.parameters(), self.buffers()), torch.empty(0)).device

    def checked_architecture(self) -> registry.Architecture:
        """The name and options that `create_model` takes to build it again, or a ValueError."""
        return self._architecture or registry.architecture_of(type(self), *self._arguments)

    @property
    def architecture(self) -> registry.Architecture | None:
        """The same, or None."""
        with contextlib.suppress(ValueError):
            return self.checked_architecture()
        return None

    @architecture.setter
    def architecture(self, value: registry.Architecture | None) -> None:
        self._architecture = value

    def export_metadata(self) -> dict[str, str]:
        """What a file says of this model, beside its weights or its graph."""
        name, options = self.architecture or (None, {})
        classes = dataclasses.asdict(self.classes)
        if not self.classes.zero_is_void:
            del classes["zero_is_void"]
        description = {
            "version": DESCRIPTION_VERSION,
            "architecture": name,
            "options": options,
            "classes": classes,
            "preprocessing": dataclasses.asdict(self.preprocessing),
        }
        return {METADATA_KEY: json.dumps(description)}

    def run(self, x: Tensor, aux: bool) -> Heads:
        raise NotImplementedError

    def heads(self, x: Tensor, *, aux: bool = True) -> Heads:
        """Run the network on preprocessed images [B, 3, H, W], short of the last resize."""
        return self.run(self.prepared(x), aux)

    def main_logits(self, x: Tensor) -> Tensor:
        return self.heads(x, aux=False).main

    def prepared(self, x: Tensor) -> Tensor:
        """What `run` takes."""
        if x.dim() != 4 or x.shape[1] != 3 or not x.is_floating_point():
            raise ValueError(
                f"{type(self).__name__}: x must be floating-point [B, 3, H, W], got {x.dtype} "
                f"{list(x.shape)}; model.preprocessing turns uint8 images into that"
            )
        x = resize(x, [max(side, self.smallest_side) for side in x.shape[2:]])
        return x.contiguous(memory_format=torch.channels_last)

    def coarse_logits(self, x: Tensor, size: Sequence[int], wrap: bool) -> Coarse:
        (height, width), margin = size, 0
        if wrap:
            extra = wrap_margin(x.shape[-1])
            margin = round(extra * width / x.shape[-1])
            x = torch.cat([x[..., -extra:], x, x[..., :extra]], -1)
        return Coarse(
            self.main_logits(x),
            (height, width + 2 * margin),
            slice(margin, margin + width),
        )

    def forward(self, x: Tensor) -> Tensor:
        """Logits [B, outputs, H, W]."""
        return self.logits(x)

    def logits(
        self, x: Tensor, size: tuple[int, int] | None = None, *, wrap: bool = False
    ) -> Tensor:
        """The same, with the options of `predict`."""
        logits, padded, columns = self.coarse_logits(x, size or x.shape[-2:], wrap)
        logits = resize(
            logits.contiguous(memory_format=memory_format(x)), padded, self.align_corners
        )
        return logits[..., columns] if wrap else logits

    @torch.no_grad()
    def predict(
        self, x: Tensor, size: tuple[int, int] | None = None, *, wrap: bool = False
    ) -> Tensor:
        """Labels, int64 [B, H, W] or of `size`, with 255 for void. Full-size logits never exist.

        With `wrap`, each edge of a 360° image is shown an eighth of its width from the other.
        """
        return self.labels_of(self.coarse_logits(x, size or x.shape[-2:], wrap))

    @torch.no_grad()
    def predict_with_uncertainty(
        self, x: Tensor, size: tuple[int, int] | None = None, *, wrap: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Also each pixel's entropy, from 0 for one certain class to 1 for no idea."""
        logits, padded, columns = coarse = self.coarse_logits(x, size or x.shape[-2:], wrap)
        entropy = torch.special.entr(logits.float().softmax(1)).sum(1, keepdim=True)
        entropy = resize(entropy / math.log(max(2, logits.shape[1])), padded, self.align_corners)
        return self.labels_of(coarse), entropy[:, 0, :, columns].clamp(0, 1)

    def labels_of(self, coarse: Coarse) -> Tensor:
        outputs = pk.upsample_argmax(coarse.logits, coarse.size, align_corners=self.align_corners)
        labels = self.as_labels(outputs[..., coarse.columns].contiguous())
        check_finite(coarse.logits)  # Last, since it waits for a GPU.
        return labels

    def as_outputs(self, labels: Tensor) -> Tensor:
        """From labels to the places of their logits. Void stays 255."""
        void = self.classes.void_output
        return labels if void is None else labels + ((labels >= void) & (labels != VOID))

    def as_labels(self, outputs: Tensor) -> Tensor:
        """From the places of logits to labels, which differ only where an output means void."""
        void = self.classes.void_output
        return (
            outputs
            if void is None
            else torch.where(outputs == void, VOID, outputs - (outputs > void).long())
        )

    def loss(self, logits: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        """The cross-entropy of `heads(x).main` or `.aux` with labels [B, H, W]. Void is ignored."""
        if (void := self.classes.void_output) is not None and weight is not None:
            weight = torch.cat([weight[:void], weight.new_zeros(1), weight[void:]])
        return pk.upsample_cross_entropy(
            logits, self.as_outputs(target), weight=weight, align_corners=self.align_corners
        )
