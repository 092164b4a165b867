"""Caffe files, as OpenCV 4 reads them."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pano_kernels.export import caffe, to_caffe
from pano_models import create_model
from support import lively

STOCK = {"Concat", "Convolution", "Deconvolution", "Eltwise", "Pooling", "ReLU", "Scale"}


READ = """
import sys, cv2, numpy
net = cv2.dnn.readNetFromCaffe(sys.argv[1] + ".prototxt", sys.argv[1] + ".caffemodel")
net.setInput(numpy.load(sys.argv[1] + ".npy"), "input")
numpy.save(sys.argv[1] + ".npy", net.forward())
"""


@pytest.fixture
def opencv_4():
    if not (folder := os.environ.get("PANO_TEST_OPENCV_4")):
        pytest.skip("set PANO_TEST_OPENCV_4 to a folder that holds OpenCV 4")
    return os.pathsep.join([folder, *filter(None, [os.environ.get("PYTHONPATH")])])


@pytest.fixture
def run_caffe(path, opencv_4):
    def run(module, x):
        to_caffe(module, (torch.randn_like(x),), path)
        np.save(path.with_suffix(".npy"), x.numpy())
        command = [sys.executable, "-c", READ, path.with_suffix("")]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": opencv_4}, check=True)
        return torch.from_numpy(np.load(path.with_suffix(".npy")))

    return run


def test_the_export_reads_its_files_back_where_it_can(path, opencv_4, run_python):
    code = f"""
    from unittest import mock
    import cv2
    from pano_kernels.export import to_caffe
    cv2.dnn.readNetFromCaffe = reader = mock.Mock(wraps=cv2.dnn.readNetFromCaffe)
    agreement = to_caffe(torch.nn.Conv2d(3, 4, 3), (torch.randn(1, 3, 9, 9),), {str(path)!r})
    print(reader.call_count, agreement.error < 1e-5)
    """
    result = run_python(code, PYTHONPATH=opencv_4)
    assert result.stdout.split() == ["1", "True"], result.stderr


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("enet", (72, 200)),
        ("erfnet", (72, 200)),
        ("erfnet", (45, 67)),
        *(
            pytest.param(each, (400, 2048), marks=pytest.mark.release)
            for each in ("enet", "erfnet")
        ),
    ],
    ids=str,
)
def test_network(name, size, path, run_caffe, no_grad):
    model, x = lively.network(name), torch.randn(1, 3, *size)
    actual, expected = run_caffe(model, x), model(x)
    assert (actual.argmax(1) == expected.argmax(1)).float().mean() >= 0.999
    assert name == "enet" or lively.error(actual, expected) <= 1e-4
    text = path.with_suffix(".prototxt").read_text()
    assert set(re.findall(r'type: "(\w+)"', text)) <= STOCK
    assert 'top: "output"' in text
    # TensorRT's parser ignores or misreads these.
    assert not re.search("coeff|kernel_size|negative_slope|ceil_mode", text)


def test_unpooling_breaks_ties_as_torch_does(as_module, run_caffe):
    def unpool(x):
        pooled, indices = F.max_pool2d(x, 2, return_indices=True)
        return F.max_unpool2d(pooled + pooled, indices, 2)

    x = torch.randn(2, 3, 8, 12).round() + 1e-6 * torch.randint(2, (2, 3, 8, 12))
    assert torch.equal(run_caffe(as_module(unpool), x), unpool(x))


@pytest.mark.parametrize("slopes", [[-2, 0, 1], [-1, 0.5, 3]])
def test_prelu(slopes, run_caffe, no_grad):
    module, x = nn.PReLU(3), torch.randn(1, 3, 4, 5)
    module.weight.copy_(torch.tensor(slopes))
    assert lively.error(run_caffe(module, x), module(x)) < 1e-6


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("fanet", (64, 64), "fast_attention in attention.0"),
        ("segformer_b0", (64, 64), "in encoder.stage1.embed_norm"),
        ("enet", (60, 64), "sides that 8 divides"),
    ],
)
def test_refusals_name_the_layer(name, size, message, path):
    with pytest.raises(ValueError, match=message):
        to_caffe(create_model(name), (torch.randn(1, 3, *size),), path)
    assert not list(path.parent.iterdir())


def test_without_a_reader_the_layers_are_still_checked(path, as_module, monkeypatch):
    monkeypatch.setattr(caffe, "has_reader", lambda: False)
    x = torch.randn(1, 3, 4, 4)
    with pytest.raises(ValueError, match="disagrees"):
        to_caffe(as_module(lambda x: x.relu() if torch.compiler.is_exporting() else x), (x,), path)
    assert not list(path.parent.iterdir())
    assert to_caffe(nn.ReLU(), (x,), path).error == 0
