"""`Predictor`: frames in, labels out."""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pano_kernels.geometry import Rig, Stitcher
from pano_models.errors import OptionError
from pano_models.io.overlap import prefetch
from pano_models.pipeline import calibration as calibrating
from pano_models.pipeline import devices, models, replay
from pano_models.pipeline.exported import Exported
from pano_models.pipeline.frames import Frames, Uploader, adopt, check_stream, in_order
from pano_models.pipeline.labeller import Labeller, Prediction, check_unnormalised, shrunk
from pano_models.pipeline.options import MAX_NETWORK_PIXELS, Precision, RigOptions
from pano_models.pipeline.stitching import Stitching


class _Upload(NamedTuple):
    frames: list[Tensor]
    home: torch.device | None  # of the caller's tensors; None for arrays
    launched: replay.Launched | None = None

    @property
    def is_from_host(self) -> bool:
        return self.home is None or self.home.type == "cpu"


class Predictor:
    """Labels frames as `pano segment` does. docs/predictor.md has examples.

    Args:
        weights_or_model: What `load_model` takes, an exported file, or a `Segmenter`. A plain one
            is copied and optimized; an optimized one is used as it is.
        rig: A calibration file, a `Rig` or a `Stitcher`. An exported file may hold its own.
        device: By default a model's own, and otherwise a GPU if there is one.
        wrap: Give context across the seam of a 360° image. On by default for a 360° rig.
        per_camera: Segment each camera's frame, then stitch the labels.
        uncertainty: Give (labels, uncertainty), the latter from 0 for certain to 255.
        calibration: For `precision="int8"`, typical frames, or paths of images and their folders.
        max_pixels: A larger image is shrunk for the network. Its labels keep its full size.
        rig_options: Those of `pano stitch`, such as `size=(400, 2048)`, `fov=180` or `rescale`.

    Attributes:
        model: The model that runs, with its `classes`.
        cameras: The names of the rig's cameras, in the order of a list of frames.
    """

    def __init__(
        self,
        weights_or_model: models.ModelSource,
        rig: str | os.PathLike[str] | Rig | Stitcher | None = None,
        device: torch.device | str | None = None,
        *,
        wrap: bool | None = None,
        per_camera: bool = False,
        uncertainty: bool = False,
        precision: Precision = "float32",
        calibration: calibrating.Calibration | None = None,
        max_pixels: int = MAX_NETWORK_PIXELS,
        **rig_options: Any,
    ) -> None:
        if not max_pixels >= 1:
            raise OptionError(f"`max_pixels` must be at least 1, got {max_pixels}")
        if isinstance(rig, str | os.PathLike):
            rig_options["rig"], rig = Path(rig), None
        if not isinstance(rig, Rig | Stitcher | None):
            raise TypeError(f"rig must be a path, a Rig or a Stitcher, got {type(rig).__name__}")
        options = RigOptions.from_keywords(**rig_options)
        self.model = model = models.opened(weights_or_model, device, precision)
        calibrating.check(precision, calibration)
        self.device, self.uncertainty = model.device, uncertainty
        self.rig: Rig | None = None
        self.cameras: tuple[str, ...] = ()
        self._stitcher_for: Callable[[Sequence[Tensor]], Stitcher | None] = lambda frames: None

        wraps = self._take_rig(rig, options)
        if not self.cameras and (per_camera or options.changed):
            raise OptionError("`per_camera` and the options of the rig and the panorama need `rig`")
        if isinstance(model, Exported):
            model.check_options(wrap=wrap, per_camera=per_camera, uncertainty=uncertainty)
            wraps = model.wraps
        wrap = wraps if wrap is None else wrap
        self._uploader = Uploader(self.device)
        typical = None if calibration is None else self._shown(calibration, per_camera, max_pixels)
        self.model = model = models.optimized(model, precision, typical)
        is_whole = replay.can_replay(model) and replay.has_usual_steps(model)
        self._replayer = replay.Replayer(model) if is_whole else None
        model = self._replayer.model if self._replayer else replay.with_replayed_network(model)
        self._labeller = Labeller(model, wrap, per_camera, uncertainty, max_pixels)

    def _shown(
        self, calibration: calibrating.Calibration, per_camera: bool, max_pixels: int
    ) -> Iterator[Tensor]:
        """The images that the network would get for these frames."""
        for each in calibrating.frames_of(calibration, self.rig):
            frames = self._upload(each).frames
            stitcher = self._stitcher_for(frames)
            for image in frames if stitcher is None or per_camera else [stitcher(frames)]:
                yield shrunk(image, max_pixels)

    def _take_rig(self, rig: Rig | Stitcher | None, options: RigOptions) -> bool:
        """Gives whether the panorama is of 360°."""
        model = self.model
        if isinstance(model, Exported) and model.holds_rig:
            if "rig" in model.metadata and not isinstance(rig, Stitcher):
                return self._take_stitching(
                    Stitching.of_file(model.metadata, options, self.device, rig)
                )
            if rig is not None or options.changed:
                raise OptionError(f"{model.path} stitches for itself; leave out `rig`")
            self.cameras = tuple(spec.name for spec in model.runner.inputs)
        elif isinstance(rig, Stitcher):
            return self._take_stitcher(rig, options)
        elif rig is not None or options.rig is not None:
            return self._take_stitching(Stitching(options, self.device, rig=rig))
        return False

    def _take_stitching(self, stitching: Stitching) -> bool:
        self.rig, self.cameras = stitching.rig, stitching.rig.names
        self._stitcher_for = stitching.stitcher_for
        return stitching.target.wraps

    def _take_stitcher(self, stitcher: Stitcher, options: RigOptions) -> bool:
        check_unnormalised("Predictor", stitcher)
        if options.changed:
            raise OptionError(f"`{options.changed[0]}` cannot change a Stitcher; give the Rig")
        if not devices.is_on(stitcher.valid.device, self.device):
            stitcher = copy.deepcopy(stitcher).to(self.device)
        self.cameras = tuple(getattr(each, "name", "panorama") for each in stitcher.sources)
        self._stitcher_for = lambda frames: stitcher
        return stitcher.target.wraps

    def __call__(self, frames: Frames) -> Any:
        """uint8 labels [H, W], with 255 for void and unseen, of uint8 RGB [H, W, 3].

        A rig takes a list of frames, or a dict by camera name, and gives the panorama's labels.
        Arrays give an array, and tensors a tensor on their own device.
        """
        return self._result(self._upload(frames))

    def stream(self, frames: Iterable[Frames]) -> Generator[Any]:
        """The same for each item, in order. A thread fetches and copies one item ahead."""
        check_stream(frames)
        return self._stream(iter(frames))

    def _stream(self, source: Iterator[Frames]) -> Generator[Any]:
        fetch = self._launch if replay.is_allowed() else self._upload
        with contextlib.closing(prefetch(map(fetch, source))) as uploads:
            for upload in uploads:
                yield self._result(upload)

    def _upload(self, frames: Frames) -> _Upload:
        ordered = in_order(frames, self.cameras)
        home = ordered[0].device if isinstance(ordered[0], Tensor) else None
        return _Upload(self._uploader(ordered), home)

    def _launch(self, frames: Frames) -> _Upload:
        """Also queues any graph that fits, so that the GPU works while the caller does."""
        upload = self._upload(frames)
        if self._replayer is None:
            return upload
        launched = self._replayer.launch(upload.frames, False, to_host=upload.is_from_host)
        return upload._replace(launched=launched)

    def _result(self, upload: _Upload) -> Any:
        if upload.launched:
            maps = upload.launched.wait()
        else:
            adopt(upload.frames)
            maps = self.run(upload.frames, to_host=upload.is_from_host).maps
        if upload.is_from_host and self._replayer:  # A caller who keeps them must not pin memory.
            maps = [torch.from_numpy(each.numpy().copy()) for each in maps]
        found = [
            each[0].numpy() if upload.home is None else each[0].to(upload.home) for each in maps
        ]
        return tuple(found) if self.uncertainty else found[0]

    @torch.no_grad()
    def run(
        self, frames: Sequence[Tensor], *, with_image: bool = False, to_host: bool = False
    ) -> Prediction:
        """For the commands, whose frames are on the device already, as uint8 [1, 3, H, W]."""
        stitcher = self._stitcher_for(frames)
        work = functools.partial(_maps_and_image, self._labeller, stitcher, with_image)
        if self._replayer and not self._labeller.shrinks(frames, stitcher):
            found = self._replayer(work, frames, with_image, to_host=to_host)
        else:
            found = [each.cpu() if to_host else each for each in work(frames)]
        return Prediction(found[:-1], found[-1]) if with_image else Prediction(found)


def _maps_and_image(
    labeller: Labeller, stitcher: Stitcher | None, with_image: bool, frames: Sequence[Tensor]
) -> list[Tensor]:
    if isinstance(model := labeller.model, Exported) and model.holds_rig:
        maps, image = [model.labels_of_frames(frames).byte()], None
    else:
        maps, image, _ = labeller(frames, stitcher)
    if not with_image:
        return maps
    if image is None:
        assert stitcher is not None
        image = stitcher(frames)
    return [*maps, image]
