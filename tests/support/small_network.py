"""A user's own network, small enough to train in a second."""

import torch
from torch import nn

from pano_kernels.nn.units import conv_bn_act
from pano_models import Heads, Segmenter


class Small(Segmenter):
    def __init__(self, classes=9, seed=0):
        super().__init__(classes)
        torch.manual_seed(seed)
        self.encoder = nn.Sequential(
            conv_bn_act(3, 16, 3, nn.ReLU(), stride=2), conv_bn_act(16, 16, 3, nn.ReLU(), stride=2)
        )
        self.neck = nn.Sequential(conv_bn_act(16, 16, 3, nn.ReLU()), nn.Dropout(0.1))
        self.main, self.aux = nn.Conv2d(16, classes, 1), nn.Conv2d(16, classes, 1)

    def run(self, x, aux):
        backbone = self.encoder(x)
        feature = self.neck(backbone)
        return Heads(self.main(feature), self.aux(backbone) if aux else None, feature, backbone)


def same_weights(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)
