"""Other libraries' networks, of unlike kinds, at a size that `optimize` has not seen."""

import pytest
import torch

import pano_kernels as pk
from support import foreign_networks
from support.inference import assert_same

# The operators that may stay PyTorch's.
LEFT = {
    "vit_tiny_patch16_224": {"cat", "add"},
    "swin_tiny_patch4_window7_224": {"add", "pad", "roll"},
}


@pytest.mark.parametrize("name", foreign_networks.NAMES)
def test_they_run_on_our_kernels(name):
    module = foreign_networks.create(name)
    fast = pk.optimize(module, (torch.randn(1, 3, 64, 64),))
    assert_same(fast, module, torch.randn(2, 3, 96, 160))
    left = {each.operator for each in pk.explain(fast) if each.kernel is None}
    assert left <= LEFT.get(name, set())
