"""Whatever a module does, `optimize` gives its results or refuses, naming the cause."""

import collections
import dataclasses
import functools
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

import pano_kernels as pk
from support.inference import Net, assert_same, conv, norm, operators, steps

Pair = collections.namedtuple("Pair", "first second")
GLOBAL = torch.randn(8, 1, 1)


def through_a_view(m, x):
    y = m.a(x)
    part = y[:, 2:5]
    y[:, :3].zero_()
    part.mul_(2)
    y[..., 0] = 1
    return y, part, m.b(y)


def through_a_reshape(m, x):
    y = m.a(x)
    y.flatten(2).relu_()  # a view
    y.transpose(2, 3).flatten(2).add_(1)  # a copy
    y.contiguous().mul_(2)
    F.dropout(y, training=False).sub_(1)
    return y


def into_a_new_tensor(m, x):
    result = torch.zeros(len(x), 16, *x.shape[2:])
    result[:, 8:], result[:, :4] = m.a(x), x.new_ones(())
    return result


def constants_of_the_size(m, x):
    rows = torch.arange(x.shape[2]).float()
    rows[::2] += torch.tensor(0.5)
    return m.a(x) + rows[:, None] / rows.max().item() + sum(rows.tolist()) / 100 + GLOBAL


def cached(m, x):
    if not hasattr(m, "ramp"):
        m.ramp = torch.linspace(0, 1, 8)[:, None, None]
    return m.a(x) * m.ramp


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x


BODIES = {
    "view": through_a_view,
    "reshape": through_a_reshape,
    "new tensor": into_a_new_tensor,
    "constants": constants_of_the_size,
    "cached": cached,
    "size": lambda m, x: m.a(x) if x.shape[2] < 15 else m.b(x).flip(2),
    "input in place": lambda m, x: m.a(x.div_(2)) + x,
    "structure": lambda m, x: {"pair": Pair(y := m.a(x), [y.argmax(1), None]), "size": x.shape[2]},
    "input and weight": lambda m, x: (x, x[0], m.a.bias, x.clone()),
    "function": lambda m, x: Doubled.apply(m.a(x)),
    "strides": lambda m, x: (y := m.a(x)).as_strided((5, 5), (y.stride(1), 1), 3),
    "view as rows": lambda m, x: m.a(x).view(len(x), -1).cumsum(1),
    "bits": lambda m, x: torch.view_as_complex(
        m.a(x)[..., :8].contiguous().unflatten(3, (4, 2))
    ).abs(),
    "spectrum": lambda m, x: torch.fft.irfft2(torch.fft.rfft2(m.a(x)) * 2),
    "types": lambda m, x: (m.a(x).double() * 2, m.b(x) + (x > 0), m.a(x).half().float() * 0 + 1),
    "shuffle": lambda m, x: m.b(F.channel_shuffle(m.a(x), 2)),
    "sampling": lambda m, x: F.grid_sample(
        y := m.a(x), y[:, :2].permute(0, 2, 3, 1).tanh(), align_corners=True
    ),
    "recurrent": lambda m, x: m.gru(m.a(x).mean(2).mT)[0],
    "recurrent cell": lambda m, x: m.cell(m.a(x).mean((2, 3))),
    "own ops": lambda m, x: pk.upsample_argmax(pk.channel_attention(m.a(x)), (30, 40)),
    "axes in place": lambda m, x: m.a(x).transpose_(1, 2).unsqueeze_(0).relu_().flatten(2),
    "unbatched": lambda m, x: m.a(x[0]).relu(),
}


@pytest.mark.parametrize("name", BODIES)
def test_it_gives_the_modules_results(name):
    module = Net(
        BODIES[name], a=conv(), b=conv(), gru=nn.GRU(8, 4, batch_first=True), cell=nn.GRUCell(8, 4)
    )
    fast = pk.optimize(module, (torch.randn(2, 8, 12, 20),))
    for shape in ((2, 8, 12, 20), (1, 8, 17, 9)):
        assert_same(fast, module, torch.randn(shape))


def test_several_inputs_and_options():
    def body(m, images, gain, *, flip=False):
        y = m.a(images["left"]) * gain + images["right"]
        return y.flip(3) if flip else y

    module, images = Net(body, a=conv()), {"left": torch.randn(1, 8, 5, 6), "right": torch.randn(6)}
    fast = pk.optimize(module, (images, 2))
    for gain in (2, 3.5, torch.tensor(4.0)):
        assert_same(fast, module, images, gain)
    torch.testing.assert_close(fast(images, gain=2, flip=True), module(images, 2).flip(3))
    with pytest.raises(TypeError, match="got a object"):
        fast(images, object())


def test_inputs_of_any_layout():
    module = nn.Sequential(conv(), nn.ReLU())
    fast, whole = (
        pk.optimize(module, (torch.randn(1, 8, 9, 9),)),
        torch.randn(2, 9, 9, 16).permute(0, 3, 1, 2),
    )
    for x in (whole[:, :8], whole[:, ::2], whole[:, 8:].mT, whole[:1, :1].expand(3, 8, 9, 9)):
        assert_same(fast, module, x)
    assert fast(whole[:, :8].clone()).is_contiguous(memory_format=torch.channels_last)
    assert fast(whole[:0, :8]).shape == (0, 8, 9, 9)
    with pytest.raises(RuntimeError, match="channel"):
        fast(whole)


def test_hooks_that_change_results_are_kept():
    module = nn.Sequential(conv(), norm(), conv())
    module[0].register_forward_hook(lambda layer, inputs, result: result + 1)
    module[1].register_forward_pre_hook(lambda layer, inputs: inputs[0].relu())
    module[2].register_forward_hook(lambda layer, inputs, result: result.tanh_() is None or None)
    module.register_forward_hook(lambda layer, inputs, result: -result)
    assert "neg" in operators(module)


def test_an_overridden_forward_is_kept():
    layer = conv()
    layer.forward = types.MethodType(lambda self, x: nn.Conv2d.forward(self, x.flip(3)), layer)
    assert operators(layer) == ["flip", "conv2d"]


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm, nn.utils.spectral_norm, parametrizations.weight_norm,
        parametrizations.spectral_norm, lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)  # fmt: skip
def test_computed_weights_are_computed_once(wrap):
    assert operators(nn.Sequential(wrap(conv()), norm())) == ["conv2d"]


def test_another_librarys_operator():
    ops = pytest.importorskip("torchvision.ops")
    body = lambda m, x: m.deform(y := m.a(x), m.offset(y))  # noqa: E731
    module = Net(body, a=conv(), offset=conv(8, 18), deform=ops.DeformConv2d(8, 8, 3, padding=1))
    assert "torchvision::deform_conv2d" in operators(module)


def counts(m, x):
    m.norm.num_batches_tracked += 1
    return x * m.norm.num_batches_tracked


def remembers(m, x):
    y, m.last = m.a(x) + getattr(m, "last", 0), x
    return y


@dataclasses.dataclass
class Result:
    logits: torch.Tensor


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lambda m, x: m.a(x) if x.sum() > 0 else x, "branches on a tensor's values"),
        (lambda m, x: x * x.max().item(), "branches on a tensor's values"),
        (lambda m, x: torch.from_numpy(x.numpy() * 2), r"values with numpy\(\), in inner"),
        (lambda m, x: x * x.flatten().tolist()[0], "values with tolist"),
        (lambda m, x: x[x > 0], "shape that depends on values"),
        (lambda m, x: x + torch.randn(1), "random numbers with randn"),
        (lambda m, x: F.dropout(x), "random numbers"),
        (lambda m, x: m.norm.train()(x), "changes a parameter, a buffer or a global"),
        (
            lambda m, x: F.batch_norm(x, m.norm.running_mean, m.norm.running_var, training=True),
            "running statistics",
        ),
        (lambda m, x: x + m.a.bias[:1].add_(1), "changes a parameter"),
        (lambda m, x: torch.add(x, x, out=x.clone()), "no pure form"),
        (counts, "changes a parameter, a buffer"),
        (remembers, "keeps state between calls"),
        (lambda m, x: Result(x), "returns a Result"),
        (lambda m, x: m.a(x).log(), "not finite"),
    ],
)
def test_it_refuses_with_the_cause(body, cause):
    module = nn.Sequential(collections.OrderedDict(inner=Net(body, a=conv(), norm=norm())))
    state = {key: each.clone() for key, each in module.state_dict().items()}
    with pytest.raises(ValueError, match=cause):
        pk.optimize(module, (torch.randn(2, 8, 5, 5),))
    torch.testing.assert_close(dict(module.state_dict()), state)


def test_a_functions_cache_is_left_with_real_tensors():
    @functools.cache
    def ramp(width):
        values = torch.arange(width).float()
        values[::2] = 1
        return values

    module = Net(lambda m, x: m.a(x) * ramp(x.shape[3]), a=conv())
    fast, x = pk.optimize(module, (torch.randn(1, 8, 5, 5),)), torch.randn(1, 8, 3, 4)
    actual = fast(x)
    assert (type(ramp(4)), ramp(4).tolist()) == (torch.Tensor, [1, 1, 1, 3])
    torch.testing.assert_close(actual, module(x))
    for width in (4, 5):
        module(torch.randn(2, 8, 3, width)).sum().backward()
        assert_same(fast, module, torch.randn(2, 8, 3, width))


@pytest.mark.parametrize("hook", [lambda *_: None, lambda layer, inputs, result: result])
def test_a_hook_that_only_watches_is_refused(hook):
    module = nn.Sequential(conv(), conv())
    module[1].register_forward_hook(hook)
    with pytest.raises(ValueError, match=r"hook that only watches.*, in 1"):
        steps(module)


def test_a_later_size_is_refused_too():
    module = Net(lambda m, x: x if len(x) == 1 else x / x.max().item())
    fast = pk.optimize(module, (torch.randn(1, 3),))
    with pytest.raises(ValueError, match="branches on a tensor's values"):
        fast(torch.randn(2, 3))


def test_an_error_of_a_thousandth_is_refused(monkeypatch):
    def wrong(weight, scale, groups):
        return weight * scale[..., None] * 1.001

    monkeypatch.setattr("pano_kernels.inference.passes.fold_scaling._weight", wrong)
    with pytest.raises(ValueError, match="would change the results of Sequential: one differs by"):
        steps(nn.Sequential(conv(), norm()))


def test_wrong_arguments():
    x = torch.randn(1, 8, 5, 5)
    with pytest.raises(TypeError, match=r"such as \(x,\)"):
        pk.optimize(conv(), x)
    with pytest.raises(TypeError, match="got function"):
        pk.optimize(lambda x: x, (x,))
    with pytest.raises(ValueError, match="must hold values"):
        pk.optimize(conv(), (x[:0],))
    with pytest.raises(ValueError, match=r"no torch\.float16 on cpu"):
        pk.optimize(conv(), (x,), dtype=torch.float16)
