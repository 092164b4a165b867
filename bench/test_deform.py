import pytest

from harness.deform_cases import TEN_TIMES, TUNED, UNTUNED
from harness.measure import HALF_TOO, OURS, measure, runs


@pytest.mark.parametrize(
    ("case", "run"),
    [
        *runs(TUNED | UNTUNED, "cpu"),
        *runs(TUNED | UNTUNED, "cpu", layouts=["nhwc"], only=OURS),
        *runs(TEN_TIMES, "cpu", layouts=["nchw", "nhwc"], only=OURS),
        *runs(TUNED, "cuda", (1, 8), HALF_TOO),
        *runs(UNTUNED, "cuda", (8,), HALF_TOO),
        *runs(TUNED, "cuda", (8,), HALF_TOO, ["nhwc"], only=OURS),
    ],
)
def test_deform(benchmark, case, run):
    measure(benchmark, case, run)
