"""DPE, DMLP and the decoder's tail through the C API, which the CUDA module exports."""

import dataclasses
from ctypes import POINTER, byref, c_float, c_size_t, c_void_p

import pytest
import torch
import torch.nn.functional as F

from pano_kernels.geometry import Camera, Cylinder, Rig, Stitcher
from support import compare
from support.c_api import NCHW, NHWC, Api, CActivation, CTensor, assign, ints, struct
from support.deform_layers import ACTIVATIONS, Layer, dmlp

pytestmark = pytest.mark.parametrize("backend", ["cuda"], indirect=True)
WEIGHTS = "weight", "bias", "depthwise", "predictor", "predictor_bias"


CLayer = struct(
    **ints("kind channels out_channels kernel_size stride wrap"),
    offset_limit=c_float,
    activation=CActivation,
    final_activation=CActivation,
)
CWeights = struct(**dict.fromkeys(WEIGHTS, c_void_p))
CTail = struct(logits=POINTER(CTensor), **ints("count height width align_sum align_corners"))


@pytest.fixture
def api(backend):
    return Api(backend.device)


def layer_call(api, layer, dtype=torch.float32, layouts=(NCHW, NCHW, NCHW)):
    """The arguments of pano_deform_forward by name, its output, and the expected values."""
    operands = layer.operands(dtype)
    wide = {name: api.upload(each.float()) for name, each in operands.items()}
    described = CLayer(
        layer.mlp, layer.channels, layer.outputs, layer.side, layer.stride, layer.wrap,
        layer.offset_limit(layer.size),
        CActivation(list(ACTIVATIONS).index(layer.activation), wide.get("parameters")),
        CActivation(list(ACTIVATIONS).index(layer.final_activation), wide.get("final_parameters")),
    )  # fmt: skip
    packed = api.buffer("deform_packed_bytes", described)
    api("deform_pack", described, CWeights(*map(wide.get, WEIGHTS)), *packed, None)
    input = api.tensor(operands["input"], layouts[0])
    workspace = api.buffer("deform_workspace_bytes", described, input)
    call = {
        "layer": described,
        "packed": packed[0],
        "packed_bytes": packed[1],
        "input": input,
        "residual": api.tensor(operands["residual"], layouts[1]) if layer.residual else None,
        "output": api.tensor(torch.zeros(layer.out_shape, dtype=dtype), layouts[2]),
        "workspace": workspace[0],
        "workspace_bytes": workspace[1],
        "stream": None,
    }
    return call, api.kept[-1], layer.oracle(operands)


@pytest.mark.parametrize(
    "layer",
    [
        Layer(3, 9, (14, 21), side=7, stride=4, batch=2, activation="gelu"),
        Layer(8, 5, (5, 12), wrap=True, residual=True, bias=False, final_activation="clamp"),
        dmlp(12, 7, (5, 13), batch=2, residual=True, activation="prelu", final_activation="mish"),
    ],
    ids=["stem", "dpe", "dmlp"],
)
@pytest.mark.parametrize(
    ("dtype", "layouts"),
    [(torch.float32, (NCHW, NHWC, NCHW)), (torch.float16, (NHWC, NCHW, NHWC))],
    ids=["float32", "float16"],
)
def test_layers(api, layer, dtype, layouts):
    call, output, expected = layer_call(api, layer, dtype, layouts)
    in_place = layouts[0] == NHWC and layer.channels % 4 == 0
    assert (call["workspace_bytes"].value == 0) == in_place
    api("deform_forward", *call.values())
    compare.assert_close(output, expected)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("layer", None, "layer is null"),
        ("layer.kind", 1, "DMLP's kernel_size and stride must be 1"),
        ("layer.stride", 0, "stride must be from 1 to 31, got 0"),
        ("layer.offset_limit", float("nan"), "offset_limit must be zero or more"),
        ("layer.activation.kind", 2, "activation needs parameters"),
        ("layer.final_activation.kind", 13, "final_activation is of an unknown kind"),
        ("packed", c_void_p(8), "packed must be aligned to 16 bytes"),
        ("packed_bytes", c_size_t(4), r"packed needs \d+ bytes, got 4"),
        ("input.channels", 5, "input needs 4 channels, got 5"),
        ("input.height", -1, r"input is \[1, 4, -1, 6\]; sizes must be positive"),
        ("input.dtype", 3, "input has an unknown dtype"),
        ("input.data", None, "input is null"),
        ("residual.dtype", 1, "residual must have the input's dtype"),
        ("output.width", 7, r"output must be \[1, 4, 3, 6\], got \[1, 4, 3, 7\]"),
        ("workspace", None, "workspace is null"),
        ("workspace_bytes", c_size_t(0), "workspace needs 288 bytes, got 0"),
    ],
    ids=lambda each: each.split()[0] if isinstance(each, str) else "",
)
def test_a_wrong_layer_is_named(api, path, value, message):
    call, output, _ = layer_call(api, Layer(4, 4, (3, 6), residual=True))
    assign(call, path, value)
    with pytest.raises(ValueError, match=f"pano_deform_forward: {message}"):
        api("deform_forward", *call.values())
    assert not output.any()


def test_what_the_output_may_be(api):
    layer = dmlp(4, 4, (3, 6), residual=True)
    call, _, expected = layer_call(api, layer)
    with pytest.raises(ValueError, match="the output cannot be the input"):
        api("deform_forward", *(call | {"output": call["input"]}).values())
    call["residual"] = call["output"] = api.tensor(layer.operands()["residual"], NHWC)
    api("deform_forward", *call.values())
    compare.assert_close(api.kept[-1], expected)


def test_dmlp_needs_its_depthwise_weights(api):
    call, _, _ = layer_call(api, dmlp(4, 4, (3, 6)))
    weights = CWeights(weight=call["input"].data, predictor=call["input"].data)
    with pytest.raises(ValueError, match="DMLP needs depthwise weights"):
        api("deform_pack", call["layer"], weights, call["packed"], call["packed_bytes"], None)


@dataclasses.dataclass
class Tail:
    sizes: tuple = ((6, 20), (3, 10), (2, 5), (1, 3))
    size: tuple = (23, 80)
    classes: int = 19
    batch: int = 2
    dtype: torch.dtype = torch.float32
    align_sum: bool = True
    align_corners: bool = False

    def call(self, api, pipeline=None, margin=0):
        """The arguments of pano_tail_labels by name, its labels, and the full logits."""
        torch.manual_seed(0)
        maps = [torch.randn(self.batch, self.classes, *each).to(self.dtype) for each in self.sizes]
        described = (CTensor * len(maps))(*(api.tensor(x, i % 2) for i, x in enumerate(maps)))
        tail = CTail(described, len(maps), *self.size, self.align_sum, self.align_corners)
        workspace = api.buffer("tail_workspace_bytes", tail)
        shape = self.batch, self.size[0], self.size[1] - 2 * margin
        call = {
            "tail": tail,
            "pipeline": pipeline,
            "labels": c_void_p(api.upload(torch.full(shape, 254, dtype=torch.uint8))),
            "workspace": workspace[0],
            "workspace_bytes": workspace[1],
            "stream": None,
        }
        total = sum(
            F.interpolate(x.double(), self.sizes[0], None, "bilinear", self.align_sum) for x in maps
        )
        logits = F.interpolate(total, self.size, None, "bilinear", self.align_corners)
        return call, api.kept[-1], logits


@pytest.mark.parametrize(
    "tail",
    [
        Tail(),
        Tail(dtype=torch.float16, align_sum=False, align_corners=True),
        Tail(((2, 270), (5, 7)), (3, 300), classes=3, batch=1, dtype=torch.bfloat16),
        Tail(((4, 5),), (9, 9), classes=256),
    ],
    ids=["trans4pass", "float16", "wide", "one_map"],
)
def test_the_tail(api, tail):
    call, labels, logits = tail.call(api)
    api("tail_labels", *call.values())
    # Rounding decides between classes that all but tie.
    chosen = logits.gather(1, labels.cpu().long()[:, None])[:, 0]
    assert (logits.amax(1) - chosen).max() < 1e-4


def test_the_tail_of_a_pipeline(api, tmp_path):
    export = pytest.importorskip("pano_kernels.export", exc_type=ImportError)
    rig = Rig([Camera.from_fov(48, 32, 110, name="front")])
    stitcher = Stitcher(rig, Cylinder(70, 19), mean=[0.5] * 3, std=[0.5] * 3)
    of_class = [7, 1, 255, 2, 3]
    export.write_stitch_file(stitcher, of_class, tmp_path / "m.stitch", margin=9)
    api("open", bytes(tmp_path / "m.stitch"), 0, byref(pipeline := c_void_p()))
    call, labels, logits = Tail(size=(19, 88), classes=5).call(api, pipeline, margin=9)
    api("tail_labels", *call.values())
    expected = stitcher.mask(torch.tensor(of_class)[logits.argmax(1)[..., 9:-9]])
    assert set(expected.unique().tolist()) == set(of_class)
    assert torch.equal(labels.cpu().long(), expected)
    call["tail"].width = 70
    with pytest.raises(ValueError, match="has 5 classes at 19x88, and the tail 5 at 19x70"):
        api("tail_labels", *call.values())
    api.library.pano_close(pipeline)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("tail.count", 9, "count must be from 1 to 8, got 9"),
        ("tail.height", 0, "height and width must be positive"),
        ("tail.logits.contents.channels", 3, r"logits \[2, 3, 6, 20\] and \[2, 19, 3, 10\] differ"),
        ("tail.logits.contents.dtype", 1, "all logits must have one dtype"),
        ("tail.logits.contents.data", 2, "logits must be aligned to 4 bytes"),
        ("labels", None, "labels is null"),
        ("workspace_bytes", c_size_t(9), "workspace needs 18240 bytes, got 9"),
    ],
    ids=lambda each: each.split()[0] if isinstance(each, str) else "",
)
def test_a_wrong_tail_is_named(api, path, value, message):
    call, _, _ = Tail().call(api)
    assign(call, path, value)
    with pytest.raises(ValueError, match=f"pano_tail_labels: {message}"):
        api("tail_labels", *call.values())


def test_too_many_classes_for_bytes(api):
    with pytest.raises(ValueError, match="at most 256 classes"):
        Tail(classes=257).call(api)
