"""What the shared tests need of an op on particular shapes."""

import pytest
import torch

from support import compare


class Case:
    """A subclass gives `draw(normal)`, `ours(**operands)` and an independent `oracle`."""

    op: str
    backends = ("reference", "cpu", "cuda", "triton")
    autocasts = True

    def operands(self, seed=0):
        generator = torch.Generator().manual_seed(seed)
        return self.draw(lambda *shape: torch.randn(shape, generator=generator))

    def traceable(self, device):
        """`ours`, in a form that torch.compile can trace."""
        return self.ours

    def on(self, backend, dtype=torch.float32):
        if backend.name not in self.backends:
            pytest.skip(f"{self.op} has no {backend.name} kernel")
        return {name: each.to(backend.device, dtype) for name, each in self.operands().items()}

    def check(self, backend, operands=None, **how):
        operands = operands or self.on(backend)
        return compare.assert_matches(self.ours, self.oracle, operands, backend.device, **how)
