"""Under `torch.compile`, an optimized module is one op, and so keeps its kernels and its arena."""

import operator
import uuid
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pano_kernels.inference.shapes import dense_strides
from pano_kernels.inference.signature import Outputs, Placeholder

_modules: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_library = torch.library.Library("pano_kernels", "FRAGMENT")


def _replay(name: str, inputs: list[Tensor]) -> list[Tensor]:
    module = _modules[name]
    return module.run(module.plan(*inputs), inputs)


def _fake_replay(name: str, inputs: list[Tensor]) -> list[Tensor]:
    return [
        inputs[0].new_empty_strided(x.shape, dense_strides(x.shape, x.stride()), dtype=x.dtype)
        for x in _modules[name].plan(*inputs).outputs.tensors
    ]


_library.define("replay(str name, Tensor[] inputs) -> Tensor[]", tags=torch.Tag.needs_exact_strides)
_library.impl("replay", _replay, "CompositeExplicitAutograd")
torch.library.register_fake("pano_kernels::replay", _fake_replay, lib=_library)


def _note_outputs(name: str, *inputs: tuple[Any, ...]) -> str:
    """Leaves them where the compiler can read them, and gives that attribute's name."""
    module, key = _modules[name], f"outputs_{uuid.uuid4().hex}"
    setattr(module.compiled, key, module.plan(*(Placeholder(*each) for each in inputs)).outputs)
    return key


# What `torch.compiler.assume_constant_result` sets, without importing the compiler.
_note_outputs._dynamo_marked_constant = True  # type: ignore[attr-defined]


class Handle:
    """Names a module in compiled graphs, which are cached on disk for other processes too."""

    def __init__(self, module: Any) -> None:
        self.name = uuid.uuid4().hex
        _modules[self.name] = module

    def call(self, inputs: Sequence[Tensor]) -> Any:
        """It fixes the inputs' sizes, since each has a plan of its own."""
        described = [
            (
                tuple(map(operator.index, x.shape)),
                tuple(map(operator.index, x.stride())),
                x.dtype,
                x.device,
            )
            for x in inputs
        ]
        outputs: Outputs = getattr(self, _note_outputs(self.name, *described))
        return outputs.assemble(torch.ops.pano_kernels.replay(self.name, list(inputs)))
