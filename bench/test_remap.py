import pytest

from harness import remap_cases, stitch_cases
from harness.measure import measure, runs

TUNED = remap_cases.TUNED | stitch_cases.TUNED
CASES = TUNED | remap_cases.UNTUNED | stitch_cases.UNTUNED


@pytest.mark.parametrize(
    ("case", "run"),
    [
        *runs(CASES, "cpu", dtypes=["uint8"], layouts=["nhwc"]),
        *runs(TUNED | remap_cases.UNTUNED, "cpu", layouts=["nchw", "nhwc"]),
        *runs(TUNED, "cuda", dtypes=["uint8", "float32"], layouts=["nhwc"]),
    ],
)
def test_remap(benchmark, case, run):
    if run.who.startswith("opencv"):
        pytest.importorskip("cv2")
    measure(benchmark, case, run)
