"""Inference for any `nn.Module`: trace it, simplify and fuse its graph, and replay that."""

from pano_kernels.inference.agreement import Agreement
from pano_kernels.inference.explanation import Explanation, Step
from pano_kernels.inference.functional import explain, optimize
from pano_kernels.inference.module import Optimized

__all__ = ["Agreement", "Explanation", "Optimized", "Step", "explain", "optimize"]
