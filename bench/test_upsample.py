import pytest

from harness.measure import measure, runs
from harness.upsample_cases import TUNED, UNTUNED


@pytest.mark.parametrize(
    ("case", "run"),
    [
        *runs(TUNED | UNTUNED, "cpu", layouts=["nchw", "nhwc"]),
        *runs(TUNED | UNTUNED, "cuda", (1, 8), layouts=["nchw", "nhwc"]),
    ],
)
def test_upsample(benchmark, case, run):
    measure(benchmark, case, run)
