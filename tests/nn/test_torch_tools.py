"""Users' models that hold our layers, under the tools that PyTorch brings."""

import copy
import pickle

import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.flop_counter import FlopCounterMode

import pano_kernels as pk
from pano_kernels.geometry import Camera, Cylinder, Rig, Stitcher
from pano_models import create_model
from support import lively
from support.compare import assert_close

RIG = Rig(Camera.from_fov(16, 12, 110, yaw_deg=yaw, name=str(yaw)) for yaw in (0, 80))


class Deforming(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.moves = nn.Conv2d(8, 2 * 27, 3, 2, 2, 2)
        self.conv = pk.nn.DeformConv2d(8, 6, 3, 2, 2, 2, groups=2, **options)

    def forward(self, x):
        moves = self.moves(x)
        return self.conv(x, 3 * moves[:, :36], moves[:, 36:].sigmoid())


class Calling(nn.Module):
    def forward(self, x):
        x = pk.remap(x, coords=3 * x[:, :2].permute(0, 2, 3, 1) + 4, fill=1, wrap=True)
        return x + pk.upsample_argmax(x[..., ::2, ::2], x.shape[2:])[:, None]


class Stitching(nn.Module):
    def __init__(self):
        super().__init__()
        self.stitcher = Stitcher(RIG, Cylinder(40, 10), match_exposure=True)
        self.conv = nn.Conv2d(8, 2, 1)

    def forward(self, x):
        return self.conv(self.stitcher([x.abs(), x.flip(3).abs()]))


LAYERS = {
    "conv": Deforming,
    "wrapped conv": lambda: Deforming(wrap=True, bias=False),
    "patch embed": lambda: pk.nn.DeformablePatchEmbed(8, 4, 3, 2),
    "wrapped patch embed": lambda: pk.nn.DeformablePatchEmbed(8, 4, wrap=True),
    "mlp": lambda: pk.nn.DeformableMLP(8, 4),
    "position": lambda: pk.nn.PositionAttention(8),
    "channel": pk.nn.ChannelAttention,
    "fast": lambda: pk.nn.FastAttention(8, averaged=True),
    "functions": Calling,
    "stitcher": Stitching,
}


@pytest.fixture(params=LAYERS)
def model(request):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 1), LAYERS[request.param]())
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model.eval()


@pytest.mark.parametrize("free", [False, True], ids=["fixed", "free"])
@pytest.mark.release
def test_torchs_own_onnx_export(model, free):
    x = other = torch.randn(2, 3, 12, 16)
    axes = [0] if isinstance(model[1], Stitching) else [0, 2, 3]
    shapes = (dict.fromkeys(axes, torch.export.Dim.DYNAMIC),) if free else None
    if free:
        other = torch.randn([(3, 3, 23, 9)[i] if i in axes else x.shape[i] for i in range(4)])
    proto = torch.onnx.export(model, (x,), dynamic_shapes=shapes, verbose=False).model_proto
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    (actual,) = session.run(None, {session.get_inputs()[0].name: other.numpy()})
    assert lively.error(torch.from_numpy(actual), model(other)) < 1e-4
    # TensorRT silently samples the nearest pixel for the GridSample of torch's default opset.
    assert "GridSample" not in {node.op_type for node in proto.graph.node}


@pytest.mark.parametrize("pickled", [False, pytest.param(True, marks=pytest.mark.compiler_stack)])
def test_fx_traces_through(model, pickled):
    traced = torch.fx.symbolic_trace(model)
    if pickled:
        traced = pickle.loads(pickle.dumps(traced))
    x = torch.randn(2, 3, *((12, 16) if isinstance(model[1], Stitching) else (9, 31)))
    assert torch.equal(traced(x), model(x))


@pytest.mark.parametrize("frozen", [False, True])
def test_flops_are_those_that_torch_counts_in_the_reference(model, frozen):
    counts = []
    model[0].requires_grad_(not frozen)
    for backend in ("cpu", "reference"):
        with pk.use_backend(backend), FlopCounterMode(display=False) as counter:
            output = model(torch.randn(2, 3, 12, 16))
            forward = counter.get_total_flops()
            if output.requires_grad:
                output.sum().backward()
        counts.append((forward, counter.get_total_flops()))
    assert counts[0] == counts[1]


def test_the_counter_may_be_imported_later_and_is_not_before(run_python):
    result = run_python(
        """
        import sys
        assert "triton" not in sys.modules
        from torch.utils.flop_counter import FlopCounterMode
        x, offset, weight = torch.ones(1, 4, 5, 6), torch.ones(1, 18, 3, 4), torch.ones(7, 4, 3, 3)
        with FlopCounterMode(display=False) as counter:
            pk.deform_conv2d(x, offset, weight)
        print(counter.get_total_flops())
        """
    )
    assert result.stdout.strip() == str(2 * 7 * 36 * 12), result.stderr


def test_functional_call_differentiates_the_weights_that_it_was_given():
    model, other = (lively.network("trans4pass_tiny", 3).train() for _ in range(2))
    for parameter in other.parameters():
        parameter.data *= 1 + 0.3 * torch.randn_like(parameter)
    weights, x = dict(copy.deepcopy(other).named_parameters()), torch.randn(2, 3, 32, 48)
    for run in (lambda: torch.func.functional_call(model, weights, (x,)), lambda: other(x)):
        torch.manual_seed(1)
        run().square().mean().backward()
    actual, expected = (
        torch.cat([each.grad.flatten() for each in side])
        for side in (weights.values(), other.parameters())
    )
    assert lively.error(actual, expected) < 1e-5
    assert all(each.grad is None for each in model.parameters())


@pytest.mark.parametrize("how", ["to_empty", "assign", "emptied"])
def test_a_stitcher_survives_the_meta_device(how):
    built, x = Stitching(), torch.rand(1, 8, 12, 16)
    with torch.device("cpu" if how == "emptied" else "meta"):
        model = Stitching()
    if how != "assign":
        model.to_empty(device="cpu")
    model.load_state_dict(built.state_dict(), assign=how == "assign")
    assert all(map(torch.equal, model.buffers(), built.buffers()))
    assert torch.equal(model(x), built(x))


@pytest.mark.parametrize("children_first", [False, True])
@pytest.mark.parametrize("name", ["trans4pass_plus_tiny", "danet"])
def test_resetting_each_part_gives_the_documented_start(name, children_first):
    with torch.device("meta"):
        model = create_model(name)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.fill_(torch.nan)
    for part in list(model.modules())[:: -1 if children_first else 1]:
        getattr(part, "reset_parameters", list)()
    assert all(each.isfinite().all() for each in model.parameters())
    zeros = [
        each
        for part in model.modules()
        if isinstance(part, pk.nn.DeformablePatchEmbed)
        for each in part.predictor.parameters()
    ] + [each for key, each in model.named_parameters() if key.endswith(".1.gamma")]
    assert zeros
    assert not any(each.any() for each in zeros)


def test_a_pruned_linear_layer_loads_and_trains():
    layer, other = (pk.nn.DeformableMLP(6, 5) for _ in range(2))
    plain, x = copy.deepcopy(other), torch.randn(2, 6, 7, 9)
    for each in (layer, other):
        prune.l1_unstructured(each.linear, "weight", 0.5)
    plain.linear.weight.data *= other.linear.weight_mask
    layer.load_state_dict(other.state_dict())
    for _ in range(2):
        assert_close(layer(x), plain(x))
        for each in (layer, plain):
            each(x).square().sum().backward()
    assert_close(layer.linear.weight_orig.grad, plain.linear.weight.grad * other.linear.weight_mask)


@pytest.mark.parametrize("change", ["hook", "wrapper", "weight_norm"])
def test_whatever_stands_for_the_linear_layer_is_called(change, no_grad):
    layer, x = pk.nn.DeformableMLP(6, 5, wrap=True), torch.randn(2, 6, 7, 9)
    expected = layer(x) if change == "weight_norm" else layer(x).tanh()
    if change == "hook":
        layer.linear.register_forward_hook(lambda _, inputs, output: output.tanh())
    elif change == "wrapper":
        layer.linear = nn.Sequential(layer.linear, nn.Tanh())
    else:
        parametrizations.weight_norm(layer.linear)
    assert_close(layer(x), expected)


@pytest.mark.parametrize("autocast", [False, True])
def test_averaged_fast_attention_fits_half_precision(autocast, no_grad):
    layer, x = pk.nn.FastAttention(8, averaged=True).eval(), 30 + torch.randn(1, 8, 200, 512)
    expected = layer(x)
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        actual = layer(x) if autocast else layer.half()(x.half())
    assert lively.error(actual, expected) < 5e-3
