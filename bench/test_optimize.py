import pytest

from harness.foreign_cases import FOREIGN
from harness.measure import measure, runs


@pytest.mark.parametrize(
    ("case", "run"), runs({f"any-{name}": each for name, each in FOREIGN.items()}, "cpu")
)
def test_any_network(benchmark, case, run):
    measure(benchmark, case, run)
