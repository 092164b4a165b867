"""RCDAM's regions on the 25×128 grid of a 400×2048 panorama."""

from dataclasses import dataclass

import pytest

import pano_kernels as pk
from harness.case import Case, plain
from harness.measure import measure, runs

regions = pytest.importorskip("pano_models.adaptation.regions", exc_type=ImportError)


@dataclass(frozen=True)
class Boundary(Case):
    size: tuple[int, int]
    with_peer: bool

    def draw(self, batch, normal):
        return {"boundary": (normal(batch, *self.size) - 5).sigmoid()}

    def ours(self, boundary):
        return pk.boundary_strength(boundary)

    def trusted(self, **operands):
        with pk.use_backend("reference"):
            return self.ours(**operands)

    def contenders(self):
        return {"ours": plain(self.ours)} | (
            {"eager": plain(self.trusted)} if self.with_peer else {}
        )


class Regions(Boundary):
    """From probabilities to each pixel's score."""

    can_be_captured = False  # The number of regions comes back to the host.

    def draw(self, batch, normal):
        return super().draw(batch, normal) | {"classes": (3 * normal(19, *self.size)).softmax(0)}

    def ours(self, boundary, classes):
        return regions.construct(regions.affinity(classes, boundary[0])).scores

    def trusted(self, boundary, classes):
        """The boundary's reference takes minutes at this size, and is compared above."""
        return self.ours(boundary, classes.double())


CASES = {"boundary832": Boundary((13, 64), True), "regions3200": Regions((25, 128), False)}


@pytest.mark.parametrize(("case", "run"), [*runs(CASES, "cpu"), *runs(CASES, "cuda")])
def test_regions(benchmark, case, run):
    measure(benchmark, case, run)
