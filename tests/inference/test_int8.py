"""`optimize(dtype=torch.int8)`, against the module's own float32."""

import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import pano_kernels as pk
from pano_kernels.inference.operators import invoke
from pano_kernels.inference.replay import operands_of
from support import foreign_networks
from support.inference import Net, conv, norm


def images(count=3, shape=(2, 8, 24, 40)):
    return [(torch.randn(shape),) for _ in range(count)]


def int8(module, batches=None, **options):
    batches = batches or images()
    return pk.optimize(module, batches[0], dtype=torch.int8, calibration=batches, **options)


@torch.no_grad()
def error(fast, module, x):
    expected = module.eval()(x)
    return float((fast(x) - expected).norm() / (expected - expected.mean()).norm())


def kernels(fast, *inputs):
    return [each.kernel or each.operator for each in pk.explain(fast, inputs or None)]


def downsampling_residual(m, x):
    x = F.relu(m.first(x))
    x = F.relu(m.norm(torch.cat([m.down(x), F.max_pool2d(x, 2, ceil_mode=True)], 1)))
    return m.up(F.leaky_relu(x + m.expand(m.reduce(x).relu())))


def segmenter():
    return Net(
        downsampling_residual, first=conv(8, 12, 1), down=conv(12, 20, stride=2), norm=norm(32),
        reduce=conv(32, 16, 1), expand=conv(16, 32, 1), up=nn.ConvTranspose2d(32, 5, 2, 2),
    )  # fmt: skip


def test_feature_maps_stay_in_bytes_at_any_size():
    fast = int8(module := segmenter())
    for shape in ((2, 8, 24, 40), (1, 8, 7, 131), (3, 8, 2, 2)):
        x = torch.randn(shape)
        assert 1e-3 < error(fast, module, x) < 0.04
        *inner, last = kernels(fast, x)
        assert all(each.endswith(("to uint8", "in place")) for each in inner)
        assert (len(inner), last) == (6, "2×2 int8")


def test_op_by_op_and_as_a_copy_it_gives_the_same():
    fast, x = int8(segmenter()), torch.randn(1, 8, 24, 40)
    with torch.profiler.profile():
        assert torch.equal(watched := fast(x), copy.deepcopy(fast)(x))
    assert torch.equal(fast(x), watched)
    assert torch.equal(pickle.loads(pickle.dumps(fast))(x), watched)
    with pk.use_backend("reference"):
        assert (fast(x) - watched).norm() < 5e-3 * watched.norm()


def test_a_result_or_another_reader_keeps_float32():
    def body(m, x):
        y = m.a(x).relu()
        return m.b(y), m.c(y), y

    module = Net(body, a=conv(8, 32, 1), b=conv(32, 32, 5), c=conv(32, 32, 5))
    fast, x = int8(module), torch.randn(1, 8, 9, 9)
    assert kernels(fast) == ["1×1 int8, relu", "to uint8", "5×5 int8", "5×5 int8"]
    for ours, theirs in zip(fast(x), module(x)):
        assert ours.dtype == torch.float32
        assert (ours - theirs).norm() < 0.03 * theirs.norm()


def test_readers_with_unlike_qparams_each_get_their_own():
    module = Net(
        lambda m, x: m.b(y := m.a(x)) + m.c(y),
        a=conv(8, 32, 5),
        b=conv(32, 32, 5),
        c=conv(32, 32, 5),
    )
    fast, x = int8(module), torch.randn(1, 8, 9, 9)
    *_, last = chosen = fast._options.quantized
    chosen[last] = chosen[last]._replace(qparams=(2 * chosen[last].qparams[0], 100.0))
    assert error(fast, module, x) < 0.05


def test_a_residual_keeps_what_a_pool_of_it_drops():
    def body(m, x):
        return m.b(F.max_pool2d(y := m.a(x), 5, 1, 2)) + y

    module = Net(body, a=conv(8, 32, 1), b=conv(32, 32, 1))
    assert error(int8(module, tolerance=math.inf), module, torch.randn(1, 8, 24, 40)) < 0.03


def test_each_call_of_a_shared_layer_keeps_its_scales():
    def body(m, x):
        y = m.a(x).relu()
        levels = y, 20 * F.avg_pool2d(y, 2), 0.05 * F.avg_pool2d(y, 4)
        return [m.head(F.interpolate(each, (16, 16), mode="bilinear")) for each in levels]

    module = Net(body, a=conv(8, 32, 1), head=conv(32, 32, 5, bias=False))
    fast, x = (
        int8(module, images(3, (2, 8, 24, 24))),
        torch.randn(1, 8, 16, 16),
    )  # One resize idles.
    assert kernels(fast, x).count("5×5 int8") == 3
    for ours, theirs in zip(fast(x), module(x)):
        assert (ours - theirs).norm() < 0.05 * theirs.norm()


def test_a_transformer_with_a_mask_at_another_batch_size():
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    module, mask = (
        Net(lambda m, x, mask: m.layer(x, mask), layer=layer),
        torch.full((9, 9), -math.inf).triu(1),
    )
    fast, x = int8(module, [(torch.randn(8, 9, 32), mask) for _ in range(3)]), torch.randn(1, 9, 32)
    assert " ".join(kernels(fast, x, mask)).count(" int8") == fast.agreement.quantized == 4
    assert (fast(x, mask) - module(x, mask)).norm() < 0.03 * module(x, mask).norm()


def test_nan_from_rounding_is_refused():
    module = Net(lambda m, x: m.a(x).log(), a=conv(8, 32, 1, bias=False))
    module.a.weight.data.abs_()
    with pytest.raises(ValueError, match="too far from float32"):
        int8(module, [(torch.rand(1, 8, 24, 40) ** 40 + 1e-9,)])


@pytest.mark.parametrize("groups", [1, 9])
def test_rounding_the_weights_keeps_the_mean(groups):
    layer = conv(36, 144, 3, padding=0, stride=2, groups=groups)
    x = (
        torch.randint(1, 256, (1, 36, 1, 1))
        .float()
        .index_fill(1, torch.tensor(0), 255)
        .expand(-1, -1, 5, 5)
    )
    fast = int8(layer, [(x,)], tolerance=math.inf)
    scale = next(iter(fast._options.quantized.values())).qparams[0]
    x = (x / scale).round().clamp(max=255) * scale
    assert error(fast, layer, x) < 5e-4


def test_a_modules_own_bytes_stay_whole_numbers():
    def body(m, x):
        joined = torch.cat([F.max_pool2d(x, 2) + 200, x[:, :, ::2, ::2]], 1)
        return m.a(joined.float()), joined.relu()

    module, x = Net(body, a=conv(8, 32, 5)), torch.randint(256, (1, 4, 8, 12), dtype=torch.uint8)
    for fast in (pk.optimize(module, (x,)), int8(module, [(x,)])):
        assert torch.equal(fast(x)[1], module(x)[1])


def test_the_agreement_is_what_a_user_would_count():
    module, batches = segmenter().eval(), images()
    fast = int8(module, batches)
    x = torch.cat([each for (each,) in batches])
    ours, theirs = fast(x).argmax(1), module(x).argmax(1)
    assert fast.agreement.error == pytest.approx(error(fast, module, x), rel=1e-2)
    assert fast.agreement.labels == pytest.approx(float((ours == theirs).double().mean()), abs=1e-3)
    for name, share in fast.agreement.classes.items():
        assert share == pytest.approx(
            float((ours == theirs)[theirs == int(name)].double().mean()), abs=0.02
        )
    assert pk.optimize(module, batches[0]).agreement is None


def with_an_outlier():
    """One channel of its second layer's input is a thousand times the others, and is ignored."""
    first, second = conv(8, 8, 1), conv(8, 16, 1)
    with torch.no_grad():
        first.weight[0] *= 1000
        second.weight[:, 0] = 0
    return nn.Sequential(
        first, nn.ReLU(), second, nn.Tanh(), conv(16, 64, 5), nn.ReLU(), conv(64, 64, 5)
    )


def test_a_sensitive_layer_stays_float32():
    module, x = with_an_outlier(), torch.randn(1, 8, 24, 40)
    assert error(int8(module, tolerance=math.inf), module, x) > 0.3
    fast = int8(module)
    assert error(fast, module, x) < 0.05
    assert "2, 3" in fast.agreement.sensitive
    assert [" int8" in each for each in kernels(fast)][1:] == [False, True, True]


def test_a_poor_result_is_refused():
    with pytest.raises(ValueError, match=r"(?s)too far from float32.*of labels agree"):
        int8(with_an_outlier(), tolerance=1e-3)


def test_coordinates_stay_float32():
    def body(m, x):
        x = m.first(x).relu()
        grid = m.grid(x).tanh().permute(0, 2, 3, 1)
        return pk.deform_conv2d(
            F.grid_sample(x, grid, align_corners=True), m.offset(x), m.last.weight, padding=1
        )

    module = Net(
        body, first=conv(8, 32, 5), grid=conv(32, 2, 5), offset=conv(32, 18, 5), last=conv(32)
    )
    steps = pk.explain(int8(module, tolerance=math.inf))
    assert {each.layers[0] for each in steps if " int8" in (each.kernel or "")} == {"first"}


def test_calibration_is_read_once_and_may_reuse_its_tensor():
    module, batches, buffer = segmenter(), images(20, (1, 8, 8, 8)), torch.empty(1, 8, 8, 8)
    streamed = ((buffer.copy_(x),) for (x,) in batches)
    fast = pk.optimize(module, batches[0], dtype=torch.int8, calibration=streamed)
    assert fast.agreement == int8(module, batches).agreement
    assert 4 < fast.agreement.batches <= 8


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"calibration": None}, ValueError, "int8 needs calibration"),
        ({"dtype": torch.float32}, ValueError, "no other type takes it"),
        ({"calibration": []}, ValueError, "calibration is empty"),
        ({"calibration": [torch.ones(1, 8, 4, 4)]}, TypeError, "tuples like example_inputs"),
        ({"calibration": [(torch.ones(1, 8, 4, 4), torch.ones(1))]}, TypeError, "tuples like"),
        ({"calibration": [(torch.ones(1, 8, 4, 4) / 0,)]}, ValueError, "not finite"),
        ({"tolerance": 0}, ValueError, "must be positive"),
    ],
)
def test_wrong_options(options, kind, cause):
    with pytest.raises(kind, match=cause):
        pk.optimize(
            conv(), images()[0], **{"dtype": torch.int8, "calibration": images(), **options}
        )


_IN_CI = ("pvt_v2_b0",)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=[] if x in _IN_CI else pytest.mark.release)
        for x in foreign_networks.NAMES
    ],
)
def test_other_libraries_networks_give_what_their_references_do(name):
    """Layer by layer, since random weights amplify each rounding."""
    fast = int8(foreign_networks.create(name), images(1, (1, 3, 96, 128)), tolerance=math.inf)
    graph = fast.plan(x := torch.randn(1, 3, 64, 160)).graph
    values, quantized = {graph.inputs[0]: x}, 0
    for node in graph.nodes:
        operands = operands_of(node, values)
        values[node] = invoke(node.target, operands)
        if any(value for key, value in operands.items() if key.endswith("qparams")):
            with pk.use_backend("reference"):
                expected = invoke(node.target, operands).float()
            assert (values[node] - expected).norm() <= 0.03 * expected.norm()
            quantized += 1
    assert quantized >= 15
    torch.testing.assert_close(tree_leaves(fast(x))[0], values[graph.outputs[0]])
