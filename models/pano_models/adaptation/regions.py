"""RANet's region construction, which RCDAM uses. Matrices are [N, N], for one image's N pixels."""

from typing import NamedTuple

import torch
from torch import Tensor

import pano_kernels as pk

_JOINING = 0.8
_REPRESENTATIVES = 8


class Regions(NamedTuple):
    roots: Tensor  # [N]: each pixel's region, as its first pixel
    scores: Tensor  # [N]: each pixel's mean affinity with its region; all else has no gradient
    representatives: Tensor  # each region's best pixels, in ascending order


def _entropy(probability: Tensor) -> Tensor:
    return -(probability * probability.log() + (1 - probability) * (1 - probability).log())


def class_divergence(classes: Tensor) -> Tensor:
    """From probabilities [K, N]: the Jensen–Shannon divergence of i and j about i's own class."""
    best, clamped = classes.argmax(0), classes.clamp(0.001, 0.99)
    entropies = _entropy(clamped)
    own, own_entropy = (each.gather(0, best[None]).T for each in (clamped, entropies))
    others, other_entropies = (each.index_select(0, best) for each in (clamped, entropies))
    return _entropy((own + others) / 2) - (own_entropy + other_entropies) / 2


def affinity(classes: Tensor, boundary: Tensor) -> Tensor:
    """From class probabilities [K, h, w] and boundary probabilities [h, w]."""
    return (1 - class_divergence(classes.flatten(1))) * (
        1 - pk.boundary_strength(boundary[None])[0]
    )


def construct(affinities: Tensor) -> Regions:
    pixels = torch.arange(len(affinities), device=affinities.device)
    with torch.no_grad():
        joins = (affinities + affinities.T > 2 * _JOINING).fill_diagonal_(True)
        roots = joins.byte().argmax(1)  # the first, and so never past the diagonal
        for _ in range(len(pixels).bit_length()):
            roots = roots[roots]
    together = roots[:, None] == roots
    scores = (affinities * together).sum(1) / together.sum(1)
    order = scores.detach().argsort(descending=True, stable=True)
    grouped, regrouping = roots[order].sort(stable=True)
    rank = pixels - torch.searchsorted(grouped, grouped)
    return Regions(roots, scores, order[regrouping][rank < _REPRESENTATIVES].sort().values)
