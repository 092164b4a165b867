"""Region construction and interaction as plain float64 loops, from P2PDA's definition."""

import math
from fractions import Fraction

import torch
import torch.nn.functional as F


def boundary_strength(e):
    """Of one map [h, w]."""
    width, rows = e.shape[1], []
    for i in range(e.numel()):
        rows.append([])
        for j in range(e.numel()):
            (y, x), (end_y, end_x) = divmod(i, width), divmod(j, width)
            n, best = max(abs(end_x - x), abs(end_y - y)), e.new_zeros(())
            for t in range(1, n):
                at_y, at_x = y + Fraction(t, n) * (end_y - y), x + Fraction(t, n) * (end_x - x)
                low, high = (
                    e[math.floor(at_y), math.floor(at_x)],
                    e[math.ceil(at_y), math.ceil(at_x)],
                )
                sample = low + float(at_y % 1 + at_x % 1) * (high - low)
                best = sample if sample > best else best
            rows[-1].append(best)
    return torch.stack([torch.stack(row) for row in rows])


def affinity(p, e):
    def entropy(a):
        return -a * a.log() - (1 - a) * (1 - a).log()

    p, rows = p.flatten(1), []
    for i in range(p.shape[1]):
        c = p[:, i].argmax()
        a, b = p[c, i].clamp(0.001, 0.99), p[c].clamp(0.001, 0.99)
        rows.append(entropy((a + b) / 2) - (entropy(a) + entropy(b)) / 2)
    return (1 - torch.stack(rows)) * (1 - boundary_strength(e))


def construct(a):
    roots = []
    for i in range(len(a)):
        parent = next(j for j in range(i + 1) if (a[i, j] + a[j, i]) / 2 > 0.8)
        roots.append(i if parent == i else roots[parent])
    members = {root: [j for j, each in enumerate(roots) if each == root] for root in roots}
    scores = torch.stack([a[i, members[root]].mean() for i, root in enumerate(roots)])
    best = (sorted(each, key=lambda j: (-scores[j].item(), j))[:8] for each in members.values())
    return roots, scores, sorted(j for each in best for j in each)


def interaction(layers, x, found):
    """`found` has what `construct` gives for each image."""

    def unit(layer, x):
        x = F.conv2d(x, layer.conv.weight, padding=1)
        x = (x - x.mean((0, 2, 3), keepdim=True)) / (
            x.var((0, 2, 3), correction=0, keepdim=True) + 1e-5
        ).sqrt()
        return F.leaky_relu(
            x * (layer.scale.abs() + 1e-5).view(-1, 1, 1) + layer.shift.view(-1, 1, 1)
        )

    def transfer(x, y, s):
        return x + (x @ (s.diag() @ y).T).softmax(1) @ y

    def on_list(layer, rows):
        return unit(layer, rows.T[None, :, :, None])[0, :, :, 0].T

    features, outputs = unit(layers.features, x), []
    for q, v, (_, r, chosen) in zip(
        unit(layers.query, features), unit(layers.value, features), found
    ):
        q, v = q.flatten(1).T, v.flatten(1).T
        c = on_list(layers.collect, transfer(v[chosen], v, r))
        i = on_list(layers.interact, transfer(c, c, r[chosen]))
        outputs.append(
            unit(layers.distribute, transfer(q, i, r[chosen]).T.view(1, -1, *x.shape[2:]))
        )
    return unit(layers.final, torch.cat([features, torch.cat(outputs)], 1))
