"""`optimize`: a network's frozen inference copy, on `pano_kernels.optimize`."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

import pano_kernels as pk
from pano_kernels.inference import Agreement, Optimized
from pano_kernels.inference.calibrator import TOLERANCE
from pano_kernels.inference.snapshot import frozen_copy
from pano_models.networks.segmenter import Segmenter

_EXAMPLE = 1, 3, 64, 128  # Whole strides of any network. Each other size is traced as it comes.
# A class counts as lost if it keeps less than this share of at least so many pixels of logits.
_LEAST_KEPT, _FEWEST_PIXELS = 0.5, 500
# An override of one of these may call `heads`, which then runs unoptimized.
_PREDICTING = "forward", "logits", "coarse_logits", "predict", "predict_with_uncertainty"


class _MainLogits(nn.Module):
    """Shows the network's layers under their own names."""

    model: Segmenter

    def __init__(self, model: Segmenter) -> None:
        super().__init__()
        vars(self)["model"] = model
        self._modules, self._parameters, self._buffers = (
            model._modules,
            model._parameters,
            model._buffers,
        )

    def _get_name(self) -> str:
        return type(self.model).__name__

    def forward(self, x: Tensor) -> Tensor:
        return self.model.main_logits(x)


class Frozen(Segmenter):
    """Has a network's calls that predict, and no others. Each is also of the network's class."""

    _engine: Optimized

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("an optimized model only predicts; use the model that it was made from")

    heads = load_state_dict = _refuse

    def release_memory(self) -> None:
        """Frees the feature maps' memory, which is otherwise kept for the next call."""
        self._engine.release_memory()

    @property
    def agreement(self) -> Agreement | None:
        """Of int8 with float32."""
        return self._engine.agreement

    def train(self, mode: bool = True) -> Any:
        return self._refuse() if mode else self

    def __getattr__(self, name: str) -> Any:
        """An overridden `forward` or `predict` may use the network's layers."""
        engine: Any = self._modules["_engine"]
        return engine if name == "_engine" else getattr(engine.module.model, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self).__bases__[1],), vars(self)

    @torch.no_grad()
    def main_logits(self, x: Tensor) -> Tensor:
        return self._engine(x)


@functools.cache
def _frozen_class(kind: type[Segmenter]) -> Any:
    overrides = any(getattr(kind, name) is not getattr(Segmenter, name) for name in _PREDICTING)
    return type(kind.__name__, (Frozen, kind), {"heads": kind.heads} if overrides else {})


def _blank(kind: Any) -> Frozen:
    return object.__new__(_frozen_class(kind))


def _output_names(model: Segmenter) -> list[str]:
    names = model.classes.names
    labels = model.as_labels(torch.arange(model.classes.output_count, device="cpu")).tolist()
    return [names[each] if each < len(names) else "void" for each in labels]


def _check_labels(model: Segmenter, found: Agreement, tolerance: float) -> None:
    lost = any(
        pixels >= _FEWEST_PIXELS and matches < min(_LEAST_KEPT, 1 - tolerance) * pixels
        for pixels, matches in zip(found.pixels, found.matches)
    )
    if lost or found.labels < 1 - tolerance:
        raise ValueError(
            f"int8 changes too many of {type(model).__name__}'s labels. Use float32, or other "
            f"calibration images.\n{found}"
        )


def optimize(
    model: Segmenter, *, dtype: torch.dtype = torch.float32, cuda_graphs: bool = False,
    calibration: Iterable[tuple[Tensor]] | None = None, tolerance: float = TOLERANCE,
) -> Segmenter:  # fmt: skip
    """A frozen copy on the model's device, with the same `model(x)` and `predict(x)`, for any size.

    The options are those of `pano_kernels.optimize`. Here `tolerance` also bounds the share of
    labels that int8 changes, and no class may lose half of its pixels.
    """
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    if not isinstance(model, Segmenter) or isinstance(model, Frozen):
        raise TypeError(f"optimize takes a model that can be trained, got {type(model).__name__}")
    with torch.inference_mode(False):
        model = frozen_copy(model).float()
        if model.device.type != "cpu":
            model.to(memory_format=torch.channels_last)
    noise = torch.randn(
        _EXAMPLE, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu"
    )
    engine = pk.optimize(
        _MainLogits(model), (noise.to(model.device),), dtype=dtype, cuda_graphs=cuda_graphs,
        calibration=calibration, tolerance=tolerance,
    )  # fmt: skip
    if engine.agreement:
        engine.agreement = dataclasses.replace(engine.agreement, names=_output_names(model))
        _check_labels(model, engine.agreement, tolerance)
    frozen = _blank(type(model))
    vars(frozen).update(
        vars(model),
        _modules={"_engine": engine},
        _parameters={},
        _buffers={},
        _architecture=model.architecture,
    )
    return frozen
