import pytest

from harness.attention_cases import HUGE, TUNED, UNTUNED
from harness.measure import HALF_TOO, OURS, measure, runs


@pytest.mark.parametrize(
    ("case", "run"),
    [
        *runs(TUNED | UNTUNED, "cpu"),
        *runs(TUNED | UNTUNED, "cpu", layouts=["nhwc"], only=OURS),
        *runs(HUGE, "cpu", only=OURS),
        *runs(TUNED | UNTUNED, "cuda", (1, 4), HALF_TOO),
        *runs(TUNED | UNTUNED, "cuda", (4,), HALF_TOO, ["nhwc"], only=["ours"]),
    ],
)
def test_attention(benchmark, case, run):
    measure(benchmark, case, run)
