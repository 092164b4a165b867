"""Every Triton configuration compiles for each chip, fits it, and uses its tensor cores."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
from support import fused_layers
from support.triton_survey import LAYERS, ODD_LAYERS, SHARED_BYTES

_MOST_SPILT_BYTES = 256  # a thread
_WITHOUT_GEMMS = {
    "_copy", "mean_gradients", "merge", "_affine", "_to_planes", "_layer_norm", "_moments",
    "_normalizer", "_resize", "_pool", "_argmax",
}  # fmt: skip
_TYPES_AND_LAYOUTS = [
    ("float32", "contiguous"),
    ("float16", "channels_last"),
    ("float32", "channels_last"),
    ("bfloat16", "contiguous"),
]


def compiled(chip, *arguments):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "support.triton_survey", str(chip), *arguments]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert [row for row in rows if row["shared_bytes"] > SHARED_BYTES[chip]] == []
    return rows


_FUSED = {*fused_layers.NAMES, "argmax"}


@pytest.mark.parametrize(
    "survey",
    [
        (90, "float16", "channels_last", "first"),
        *(
            pytest.param((chip, *each, "all"), marks=pytest.mark.release)
            for chip in SHARED_BYTES
            for each in _TYPES_AND_LAYOUTS
        ),
    ],
    ids=str,
)
def test_configurations(survey):
    rows = compiled(*survey)
    assert {row["layer"] for row in rows} == set(LAYERS) | _FUSED
    assert [row for row in rows if row["stack_bytes"] > _MOST_SPILT_BYTES] == []
    assert {row["kernel"] for row in rows if not row["tensor_cores"]} <= _WITHOUT_GEMMS


@pytest.mark.release
@pytest.mark.parametrize(
    "survey", [(86, "float32", "channels_last"), (90, "bfloat16", "strided")], ids=str
)
def test_odd_layers(survey):
    assert {row["layer"] for row in compiled(*survey, "odd")} == set(ODD_LAYERS) | _FUSED
