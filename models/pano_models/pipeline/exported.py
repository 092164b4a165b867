"""An ONNX file or an engine, behind the interface of a network."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from pano_kernels import export
from pano_kernels.export.onnx import graphs
from pano_kernels.export.runner import Runner
from pano_kernels.export.tensorrt import builder
from pano_models.errors import OptionError
from pano_models.networks.segmenter import METADATA_KEY, Coarse, Segmenter
from pano_models.weights import own_format, reader


def open_runner(path: Path, device: torch.device | str) -> Runner:
    return export.Session(path) if path.suffix.lower() == ".onnx" else export.Engine(path, device)


def _engine_metadata(path: Path, engine: export.Engine) -> dict[str, str]:
    """An engine has none of its own."""
    source = path.with_suffix(".onnx")
    if not source.exists():
        raise ValueError(f"{path} needs {source.name} beside it, which names its classes")
    if engine.name.startswith(builder.NAME_PREFIX) and engine.name != builder.engine_name(source):
        raise ValueError(f"{path} was built from another {source.name}; build it again")
    return graphs.metadata(graphs.read(source))


class Exported(Segmenter):
    """An image of another size than the file's is resized for it, and its results back."""

    align_corners = False
    anchor: Tensor

    def __init__(self, path: str | os.PathLike[str], device: torch.device | str = "cpu") -> None:
        super().__init__(1)
        self.path = Path(path)
        self.runner = runner = open_runner(self.path, device)
        if isinstance(runner, export.Engine):
            stored = _engine_metadata(self.path, runner)
        else:
            assert isinstance(runner, export.Session)
            stored = runner.metadata
        if METADATA_KEY not in stored:
            raise ValueError(f"{path} does not name its classes; write it with pano export")
        with reader.naming(path):
            self.metadata, self.classes, self.preprocessing = own_format.parse(stored)
        first, last = runner.inputs[0], runner.outputs[0]
        self._takes_words = first.dtype == torch.int32  # as the stitching plugin does
        self.gives_labels = self._takes_words or first.dtype == torch.uint8
        if (
            first.at(1).shape[0] != 1
            or len(first.shape) != 4 - self._takes_words
            or len(last.shape) != 4 - self.gives_labels
        ):
            raise ValueError(f"{path} must take one image at a time, but takes {first}")
        self.register_buffer("anchor", torch.empty(0, device=runner.device))

    @property
    def device(self) -> torch.device:
        return self.anchor.device

    @property
    def holds_rig(self) -> bool:
        """A `Pipeline` that was exported from Python shows that only by its inputs and outputs."""
        (first, *others), last = self.runner.inputs, self.runner.outputs[0]
        reprojects = self.gives_labels and first.shape[1:3] != last.shape[1:]
        return "rig" in self.metadata or bool(others) or self._takes_words or reprojects

    @property
    def wraps(self) -> bool:
        return bool(self.metadata.get("wrap"))

    def check_options(self, *, wrap: bool | None, per_camera: bool, uncertainty: bool) -> None:
        """That the graph can serve those of a `Predictor`."""
        if self.holds_rig and (per_camera or uncertainty):
            raise ValueError(f"{self.path} holds a rig, and gives only the panorama's labels")
        if uncertainty:
            self._check_gives_logits()
        if wrap not in (None, self.wraps):
            raise OptionError(
                f"{self.path} was exported {'with' if self.wraps else 'without'} `wrap`"
            )

    def _check_gives_logits(self) -> None:
        if self.gives_labels:
            raise ValueError(f"{self.path} gives only labels; export the model without --pipeline")

    def labels_of_frames(self, frames: Sequence[Tensor]) -> Tensor:
        """Of a pipeline, from uint8 [1, 3, H, W] of the sizes that it was exported for."""
        return self.runner.run([each.permute(0, 2, 3, 1) for each in frames])[0].long()

    def _fitted(self, x: Tensor, wrap: bool) -> Sequence[Tensor]:
        if self.holds_rig:
            raise ValueError(f"{self.path} takes a rig's frames; export the model without --rig")
        if wrap and not self.wraps:
            raise ValueError(f"{self.path} cannot wrap; export it with --wrap")
        shape = self.runner.inputs[0].shape
        size = shape[1:3] if self.gives_labels else shape[2:]
        if x.shape[2:] != size:
            x = F.interpolate(x, size, mode="bilinear", antialias=True)
        return x.split(1)

    def coarse_logits(self, x: Tensor, size: Sequence[int], wrap: bool) -> Coarse:
        self._check_gives_logits()
        logits = torch.cat([self.runner.run([each])[0] for each in self._fitted(x, wrap)])
        return Coarse(logits, (size[0], size[1]), slice(None))

    def predict(
        self, x: Tensor, size: tuple[int, int] | None = None, *, wrap: bool = False
    ) -> Tensor:
        if not self.gives_labels:
            return super().predict(x, size, wrap=wrap)
        images = map(self.preprocessing.undo, self._fitted(x, wrap))
        labels = torch.cat([self.labels_of_frames([each]) for each in images])[:, None].byte()
        return F.interpolate(labels, size or x.shape[2:], mode="nearest-exact")[:, 0].long()
