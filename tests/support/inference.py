"""Small modules for the tests of `pk.optimize`, and the comparison that they share."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only, tree_structure

import pano_kernels as pk
from support import lively


class Net(nn.Module):
    """`body(self, *inputs)` is its forward pass."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def conv(inputs=8, outputs=8, kernel=3, **options):
    return nn.Conv2d(inputs, outputs, kernel, **{"padding": kernel // 2, **options})


def norm(channels=8):
    layer = nn.BatchNorm2d(channels)
    for each in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        each.data.uniform_(0.5, 2)
    return layer


def assert_same(fast, module, *inputs):
    """In values, structure, types and memory format."""
    with torch.no_grad():
        expected = module.eval()(*tree_map_only(torch.Tensor, torch.clone, inputs))
    before, actual = copy.deepcopy(inputs), fast(*inputs)
    torch.testing.assert_close(tree_leaves(inputs), tree_leaves(before), rtol=0, atol=0)
    assert tree_structure(actual) == tree_structure(expected)
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected)):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs
            continue
        assert ours.dtype == theirs.dtype
        assert lively.error(ours, theirs) <= 1e-4
        assert ours.is_contiguous() or not theirs.is_contiguous()


def steps(module, *shapes):
    """What `explain` says for the first shape, once all have given the module's own results."""
    shapes = shapes or ((2, 8, 12, 20), (1, 8, 17, 9))
    fast = pk.optimize(module, (torch.randn(shapes[0]),))
    for shape in shapes:
        assert_same(fast, module, torch.randn(shape))
    return pk.explain(fast)


def operators(module, *shapes):
    return [each.operator.removeprefix("fused_") for each in steps(module, *shapes)]
