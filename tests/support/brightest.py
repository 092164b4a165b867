"""A network whose labels anyone can work out, and frames for it."""

import numpy as np
import torch

from pano_models import Heads, Segmenter


class Brightest(Segmenter):
    """A pixel's label is its brightest channel."""

    def __init__(self):
        super().__init__(3)
        self.identity = torch.nn.Conv2d(3, 3, 1, bias=False)
        torch.nn.init.dirac_(self.identity.weight)

    def run(self, x, aux):
        x = self.identity(x)
        return Heads(x, None, x, x)


def solid(channel, size=(6, 8)):
    return np.broadcast_to(np.eye(3, dtype=np.uint8)[channel % 3] * 200, (*size, 3)).copy()
