"""The programs in examples/ run as a user would run them, and learn or label something."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
LEAST_PER_CENT = {"ops_in_torchvision": 90, "rig_to_labels": 90, "train_adapt_export": 50}


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.stem, marks=[pytest.mark.release] * ("train" in path.stem))
        for path in sorted(EXAMPLES.glob("*.py"))
    ],
)
def test_example(path, tmp_path):
    result = subprocess.run([sys.executable, path], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert int(re.search(r"(\d+)% of the labels", result.stdout)[1]) >= LEAST_PER_CENT[path.stem]
