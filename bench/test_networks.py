import pytest

from harness.measure import measure, runs
from harness.model_cases import GPU_TRAINING, HALF_INFERENCE, INFERENCE, TEN_TIMES, TRAINING

ON_A_GPU = {
    name: INFERENCE[name] for name in ("trans4pass_tiny", "danet", "fanet", "erfnet", "enet")
}


@pytest.mark.parametrize(
    ("case", "run"),
    [
        *runs(INFERENCE, "cpu"),
        *runs(TEN_TIMES, "cpu", only=["ours"]),
        *runs(TRAINING, "cpu", [2]),
        *runs(HALF_INFERENCE, "cuda"),
        *runs(GPU_TRAINING, "cuda", [2]),
        *runs(ON_A_GPU, "cuda", only=("ours", "ours-eager", "ours-engine", "plain")),
    ],
)
def test_network(benchmark, case, run):
    measure(benchmark, case, run)
