"""Every network: ONNX Runtime agrees, the check passes, and TensorRT-RTX builds each precision."""

import functools

import onnx_ir as ir
import pytest
import torch

from pano_kernels.export import Session, build_engine, check_onnx, to_onnx
from pano_kernels.export.onnx import tracing
from pano_kernels.geometry import Cylinder, Stitcher
from pano_models import list_models, load_model
from pano_models.deployment import Pipeline
from pano_models.street import Street, render
from pano_models.street.folders import three_cameras
from support import lively, published

EACH_KIND = "trans4pass_tiny trans4pass_plus_tiny segformer_b0 danet fanet erfnet enet".split()  # noqa: SIM905
SLOW = "trans4pass_plus_tiny", "segformer_b0", "danet", "fanet", "erfnet"
BUILDS = {"float16": "modern", "int8": "gtx1080ti", "float32": "gtx1080ti"}


@pytest.fixture
def export_each_precision(monkeypatch, path, trt):
    """Leaves the float32 file. One trace serves all three, which saves most of the time."""
    trace = tracing.trace

    def export(module, inputs, **options):
        traced = functools.cache(
            lambda: ir.to_proto(trace(*tracing.on_cpu(module, inputs), None, False))
        )
        monkeypatch.setattr(tracing, "trace", lambda *_: ir.from_proto(traced()))
        for precision, target in BUILDS.items():
            to_onnx(
                module, inputs, path, target, precision=precision, calibration=[inputs], **options
            )
            check_onnx(path, target)
            assert build_engine(path).stat().st_size > 10**5

    return export


def network(name, request, tmp_path):
    """With the oracle's weights, where it has some."""
    if name.startswith(("segformer", "nano")):
        return lively.network(name)
    state = published.state_dict(request.getfixturevalue("shared"), name)
    return load_model(published.saved(state, tmp_path))


@pytest.mark.parametrize(
    ("name", "size"),
    [
        *(pytest.param(x, (72, 200), marks=[pytest.mark.release] * (x in SLOW)) for x in EACH_KIND),
        *(pytest.param(name, (400, 2048), marks=pytest.mark.release) for name in list_models()),
    ],
    ids=str,
)
def test_network(name, size, request, path, export_each_precision, run_onnx, no_grad):
    model = network(name, request, path.parent)
    export_each_precision(model, (torch.randn(1, 3, *size),))
    x = model.preprocessing(render(Street(0), Cylinder(*size[::-1]))[0][None])
    x = x + 0.05 * torch.randn_like(x)
    actual, expected = run_onnx(path, x), model(x)
    print(
        name,
        lively.error(actual, expected),
        (actual.argmax(1) == expected.argmax(1)).float().mean(),
    )
    assert (actual.argmax(1) == expected.argmax(1)).float().mean() >= 0.999
    assert name == "enet" or lively.error(actual, expected) <= 1e-4


@pytest.mark.release
@pytest.mark.parametrize("name", EACH_KIND)
def test_network_with_plugins(name, request, path, no_grad):
    model = network(name, request, path.parent)
    to_onnx(model, (torch.randn(1, 3, 72, 200),), path, plugins=True)
    actual, expected = Session(path)(x := torch.randn(1, 3, 72, 200)), model(x)
    assert (actual.argmax(1) == expected.argmax(1)).float().mean() >= 0.999
    assert name == "enet" or lively.error(actual, expected) <= 1e-4


@pytest.mark.parametrize(
    ("frame_size", "size"),
    [((120, 192), (64, 208)), pytest.param((1208, 1920), (640, 2048), marks=pytest.mark.release)],
    ids=str,
)
def test_three_cameras_to_labels(frame_size, size, request, path, export_each_precision, run_onnx):
    model, rig = network("enet", request, path.parent), three_cameras(*frame_size[::-1])
    target = Cylinder(*size[::-1], fov_deg=180)

    def frames(seed):
        seen = (render(Street(seed), camera, (0, 0, 1.4), 0)[0] for camera in rig.cameras)
        # With a sensor's noise, without which ENet's pooling ties everywhere.
        noisy = ((each + 3 * torch.randn(each.shape)).clamp(0, 255).byte() for each in seen)
        return tuple(each.permute(1, 2, 0)[None] for each in noisy)

    pipeline = Pipeline(model, Stitcher(rig, target))
    export_each_precision(pipeline, frames(0), output_names=["labels", None])
    stitcher = Stitcher(rig, target, mean=model.preprocessing.mean, std=model.preprocessing.std)
    others = frames(1)
    expected = stitcher.mask(model.predict(stitcher([x.permute(0, 3, 1, 2) / 255 for x in others])))
    assert len(expected.unique()) > 3
    share = (run_onnx(path, *others) == expected).float().mean()
    print(share, path.stat().st_size)
    assert share >= 0.999
