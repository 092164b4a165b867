"""A benchmark times nothing that is wrong."""

from unittest import mock

import pytest
import torch

from harness.case import plain
from harness.deform_cases import Deform
from harness.measure import Run, measure
from harness.remap_cases import Remap


class Spoilt(Deform):
    """Its result is right, and the gradient by its offsets a tenth too large."""

    def contenders(self):
        def ours(offset, **others):
            return self.ours(offset=torch.lerp(offset.detach(), offset, 1.1), **others)

        return {"ours": plain(ours), "torchvision": plain(self.torchvision)}


def test_a_wrong_gradient_is_not_timed():
    benchmark, case = mock.Mock(disabled=False), Spoilt(4, 4, 3, 1, (6, 9))
    run = Run("small", "cpu", 1, "float32", "nchw", True, "ours")
    with pytest.raises(AssertionError, match="gradient by offset"):
        measure(benchmark, case, run)
    benchmark.pedantic.assert_not_called()
    measure(benchmark, case, run._replace(who="torchvision"))
    benchmark.pedantic.assert_called_once()


def test_the_grid_sample_peer_gives_the_gradient_by_the_coordinates():
    benchmark = mock.Mock(disabled=False)
    run = Run("small", "cpu", 1, "float32", "nchw", True, "grid_sample")
    measure(benchmark, Remap(3, (48, 64), (20, 30)), run)
    benchmark.pedantic.assert_called_once()


def test_only_the_trusted_result_is_without_tf32():
    seen = []

    class Watched(Deform):
        def grid_sample(self, **operands):
            seen.append(torch.backends.cudnn.conv.fp32_precision)
            return super().grid_sample(**operands)

        def contenders(self):
            return {"peer": plain(self.grid_sample)}

    run = Run("small", "cpu", 1, "float32", "nchw", False, "peer")
    measure(mock.Mock(disabled=False), Watched(4, 4, 3, 1, (6, 9)), run)
    assert (seen.count("ieee"), set(seen)) == (1, {"ieee", "tf32"})
