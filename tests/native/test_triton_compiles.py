"""Every Triton configuration compiles for each chip, fits it, and uses its tensor cores."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
from support.triton_survey import LAYERS, ODD_LAYERS, SHARED_BYTES

_MOST_SPILT_BYTES = 256  # a thread
_WITHOUT_GEMMS = ("_copy", "mean_gradients")
_TYPES_AND_LAYOUTS = [
    ("float32", "contiguous"),
    ("float16", "channels_last"),
    ("float32", "channels_last"),
    ("bfloat16", "contiguous"),
]
# The chip with the least shared memory in the widest type, and the newest as it is mostly run.
_IN_CI = [(86, "float32", "contiguous"), (90, "float16", "channels_last")]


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


@pytest.mark.parametrize(
    ("chip", "dtype", "layout"),
    [
        pytest.param(chip, *each, marks=() if (chip, *each) in _IN_CI else pytest.mark.release)
        for chip in SHARED_BYTES
        for each in _TYPES_AND_LAYOUTS
    ],
)
def test_every_configuration(chip, dtype, layout):
    rows = compiled(chip, dtype, layout)
    assert {row["layer"] for row in rows} == set(LAYERS)
    assert [row for row in rows if row["stack_bytes"] > _MOST_SPILT_BYTES] == []
    assert [
        row for row in rows if not row["tensor_cores"] and row["kernel"] not in _WITHOUT_GEMMS
    ] == []


@pytest.mark.parametrize(
    ("chip", "dtype", "layout"),
    [
        pytest.param(86, "float32", "channels_last", marks=pytest.mark.release),
        (90, "bfloat16", "strided"),
    ],
)
def test_odd_layers(chip, dtype, layout):
    assert {row["layer"] for row in compiled(chip, dtype, layout, "odd")} == set(ODD_LAYERS)
