"""A GPU for tests that have none: tensors report `cuda`, and keep their data on the CPU.

Kernels run on Triton's interpreter and the CUDA shim. docs/gpu-check.md says what is modelled.
"""

import contextlib
from unittest import mock

from pano_kernels.ops._core import backends
from support.stand_in_gpu import dispatch, kernels, runtime, tensors


@contextlib.contextmanager
def as_chip(chip):
    """`runtime.PASCAL` has no Triton, and so is spared the interpreter, which is slow."""
    backends.choose.cache_clear()
    with mock.patch("torch.cuda.get_device_properties", return_value=chip):
        yield
    backends.choose.cache_clear()


@contextlib.contextmanager
def installed():
    """For this thread, and for those that start in the block."""
    with contextlib.ExitStack() as stack:
        for part in (runtime, tensors, kernels, dispatch):
            for owner, replacements in part.patches():
                stack.enter_context(mock.patch.multiple(owner, create=True, **replacements))
        stack.enter_context(as_chip(runtime.HOPPER))
        stack.enter_context(dispatch.Dispatch())
        yield
