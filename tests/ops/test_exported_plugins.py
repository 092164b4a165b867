"""A whole exported network, with its nodes on the TensorRT plugins themselves."""

import pytest
import torch

import pano_kernels as pk
from pano_kernels.export import Session, to_onnx
from pano_kernels.export.onnx.plugins import kernels
from pano_kernels.geometry import Camera, Cylinder, Rig, Stitcher
from pano_models.deployment import Pipeline
from support import lively, plugins


@pytest.mark.release
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_cameras_to_labels(backend, real_gpu, tmp_path, monkeypatch, no_grad):
    rig = Rig(Camera.from_fov(61, 48, 130, yaw_deg=yaw, name=str(yaw)) for yaw in (0, 120, 240))
    frames = tuple(torch.randint(256, (1, 48, 61, 3), dtype=torch.uint8) for _ in rig.cameras)
    with pk.use_backend("auto"):
        pipeline = Pipeline(
            lively.network("trans4pass_tiny"), Stitcher(rig, Cylinder(64, 32)), wrap=True
        )
        to_onnx(pipeline, frames, path := tmp_path / "rig.onnx", plugins=True)
        expected = pipeline(*frames)
    tensorrt, ran = plugins.TensorRT(plugins.compile_library(tmp_path), backend.device), set()

    def on_plugin(op_type, attributes, _):
        ran.add(op_type)
        values = {
            each.name: each.value.numpy() if hasattr(each.value, "numpy") else each.value
            for each in attributes
            if not each.name.startswith("plugin_")  # The parser keeps these.
        }
        return lambda *inputs: tensorrt(op_type, values, inputs)

    monkeypatch.setattr(kernels, "load", on_plugin)
    labels, logits = Session(path)(*frames)
    assert ran == kernels.KERNELS.keys() - {"PanoDeformConv"}
    assert lively.error(logits, expected[1]) <= 1e-4
    assert len(labels.unique()) > 2
    assert (labels == expected[0]).float().mean() >= 0.999
