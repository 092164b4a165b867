"""`pano bench --op`, and the report that `--json` writes."""

import json
import sys

import pytest
import torch

from pano_models.pipeline.op_bench import measurement, operands, request
from pano_models.timing import Summary

BOTH = ["forward", "forward+backward"]


@pytest.fixture
def bench(pano, tmp_path):
    """Words such as input=1x2x3x4 are shapes, and those such as +heads=2 are options."""

    def run(words, *more):
        op, *assignments = words.split()
        flags = [
            f"--set={each[1:]}" if each[0] == "+" else f"--shape={each}" for each in assignments
        ]
        path = tmp_path / "new" / "times.json"
        status, said = pano(
            "bench", "--op", op, *flags, "--seconds=0", "--device=cpu", "--json", path, *more
        )
        return said, None if status else json.loads(path.read_text())

    return run


def test_a_summary():
    summary = Summary.of([50, 10, 40, 20, 30])
    assert summary == pytest.approx((5, 30, 10, 20, 30, 40, 46, 49.6, 50))
    assert summary.spread == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("words", "peers"),
    [
        (
            "deform_conv2d input=2x4x7x9 weight=6x2x3x1 bias=6 +stride=2x1 +padding=1 +dilation=2",
            ["reference", "torchvision"],
        ),
        ("deform_mlp input=1x4x5x6 weight=3x4 mask=1x4x5x6", ["reference", "torchvision"]),
        ("deform_mlp input=1x4x5x6 weight=3x4 +wrap=true", ["reference"]),
        ("position_attention query=1x4x5x6 key=1x4x2x3 +heads=2 +scale=0.5", ["SDPA"]),
        ("channel_attention x=2x5x3x4", ["matmul"]),
        ("fast_attention query=1x4x5x6 key=1x4x2x3 value=1x7x2x3 +averaged=true", ["matmul"]),
        ("remap image=2x3x8x9 coords=1x5x6x2", ["grid_sample"]),
        ("remap image=1x3x8x9 coords=1x5x6x2 +mode=nearest", ["grid_sample"]),
        ("remap image=1x3x8x9 coords=1x5x6x2 +mode=nearest +wrap=true", ["reference"]),
        ("upsample_argmax logits=1x5x3x4 +size=9x14 +align_corners=true", ["interpolate"]),
        ("upsample_cross_entropy logits=2x5x3x4 target=2x9x14", ["interpolate"]),
    ],
)
def test_each_op_is_timed_beside_peers_that_agree_with_it(bench, words, peers):
    if "torchvision" in peers:
        pytest.importorskip("torchvision")
    said, report = bench(words)
    assert report, said
    passes = BOTH[:1] if "argmax" in words else BOTH
    rows = [(each["pass"], each["implementation"]) for each in report["results"]]
    assert rows == [(each, who) for each in passes for who in ("pano_kernels", *peers)]
    assert said.count("%") == len(rows)
    assert all(each["difference"] < 1e-5 for each in report["results"][1 : 1 + len(peers)])


def test_the_report(bench, monkeypatch):
    medians = iter([2, 10, 5, 40])

    def latencies(*_):
        median = next(medians)
        return [0.5 * median, 0.9 * median, median, 1.1 * median, 3 * median]

    monkeypatch.setattr(measurement, "latencies", latencies)
    monkeypatch.setitem(sys.modules, "torchvision.ops", None)
    said, report = bench(
        "deform_conv2d input=1x3x20x31 weight=8x3x7x7 +stride=4 +padding=3",
        "--precision=bfloat16",
        "--channels-last",
    )
    for shown in ("2.000 ±10%", "40.000 ±10%", "2.50x", "4.00x", "torchvision is not timed"):
        assert shown in said
    assert (report["format"], report["version"], report["kind"]) == ("pano-bench", 1, "op")
    assert report["machine"]["threads"] == torch.get_num_threads()
    assert report["versions"]["torch"] == torch.__version__
    assert report["settings"] == {
        "op": "deform_conv2d",
        "shapes": {"input": [1, 3, 20, 31], "offset": [1, 98, 5, 8], "weight": [8, 3, 7, 7]},
        "options": {"stride": [4, 4], "padding": [3, 3]},
        "precision": "bfloat16",
        "channels_last": True,
    }
    assert [each["latency_ms"]["p50"] for each in report["results"]] == [2, 5, 10, 40]


def test_operands_have_the_type_and_layout_that_were_asked_for():
    asked = request.parse("remap", ["image=1x3x4x5", "coords=1x6x7x2"], [], "float16", True)
    image, coords = operands.draw(asked, torch.device("cpu")).values()
    assert (image.dtype, image.stride()) == (torch.float16, (60, 1, 15, 3))
    assert (coords.dtype, coords.stride()) == (torch.float32, (84, 14, 2, 1))


def test_a_peer_that_would_fill_the_memory_is_left_out(bench, monkeypatch):
    monkeypatch.setattr(measurement.limits, "MAX_PEER_ELEMENTS", 599)
    said, report = bench("upsample_argmax logits=1x5x2x2 +size=10")
    assert "interpolate is not timed: its tensors have 600 elements" in said
    assert [each["implementation"] for each in report["results"]] == ["pano_kernels"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("conv2d", "--op must be one of deform_conv2d, "),
        ("deform_mlp input=1x4x5x6", "needs --shape weight=OxC"),
        ("upsample_argmax logits=1x4x5x6", "needs --set size=HxW"),
        ("channel_attention y=1x4x5x6", "--shape takes NAME=VALUE for x; got 'y=1x4x5x6'"),
        ("channel_attention x=4x5x6", "x must be BxCxHxW"),
        ("channel_attention x=1x0x5x6", "x must be BxCxHxW"),
        ("channel_attention x=1x-4x5x6", "x must be BxCxHxW"),
        ("channel_attention x=1x4x5x6 x=1x4x5x7", "x takes one value"),
        ("position_attention query=1x4x5x6 +heads=two", "heads must be a whole number"),
        ("position_attention query=1x4x5x6 +heads=3", "heads must divide"),
        ("deform_mlp input=1x4x5x6 weight=3x5", "weight must be [O, 4]"),
        ("deform_conv2d input=1x4x2x2 weight=3x4x3x3", "smaller than the kernel's span"),
        ("deform_conv2d input=1x4x5x5 weight=3x4x3x3 +stride=0", "stride must be from 1"),
        ("channel_attention x=999999999x999999999x999999999x1", "limit is 536,870,912"),
        ("upsample_argmax logits=1x2x3x4 +size=100000", "results have 10,000,000,024 elements"),
        ("channel_attention x=1x100000x1x1", "results have 10,000,200,000 elements"),
        ("position_attention query=1x1x1000x1000", "takes 4,000,000,000,000 FLOPs"),
        ("upsample_argmax logits=1x100000x1x1 +size=10000", "FLOPs"),
    ],
)
def test_bad_requests_are_refused_before_anything_is_drawn(bench, monkeypatch, words, message):
    monkeypatch.delattr(operands, "draw")
    said, report = bench(words)
    assert report is None
    assert message in said


def test_options_that_would_be_ignored_are_refused(pano, bench):
    assert "need --op" in pano("bench", "--shape", "x=1x2x3x4")[1]
    for more in (["--size", "8x8"], ["model.onnx"]):
        assert "no file or --size" in bench("channel_attention x=1x2x3x4", *more)[0]


@pytest.mark.parametrize("content", [b"\x08\xff", b"[1]", b'{"version": 1}'])
def test_a_report_replaces_no_other_file(pano, tmp_path, content):
    (path := tmp_path / "model.onnx").write_bytes(content)
    assert "no earlier report" in pano("bench", "--json", path)[1]
    assert "cannot be written" in pano("bench", "--json", path / "times.json")[1]
    assert path.read_bytes() == content
