"""SegFormer (Xie et al., 2021), as the `transformers` library defines it."""

import torch
from torch import Tensor, nn

from pano_kernels.nn.units import conv_bn_act, resize
from pano_models.networks import mit
from pano_models.networks.segmenter import IMAGENET, Heads, Segmenter


class SegFormer(Segmenter):
    align_corners = False
    preprocessing = IMAGENET
    smallest_side = mit.SMALLEST_SIDE

    def __init__(self, size: mit.Size, num_classes: int) -> None:
        super().__init__(num_classes)
        width = 256 if size.depths == mit.SIZES["b1"].depths else 768
        self.encoder = mit.MixTransformer(size, deformable_stem=False, eps=1e-5)
        self.branches = nn.ModuleList(mit.Linear(each, width) for each in size.widths)
        self.fuse = conv_bn_act(4 * width, width, 1, nn.ReLU(inplace=True))
        self.dropout, self.classifier = nn.Dropout(0.1), nn.Conv2d(width, num_classes, 1)

    def run(self, x: Tensor, aux: bool) -> Heads:
        stages = self.encoder(x)
        size = stages[0].shape[2:]
        features = [
            resize(branch(stage), size, False) for branch, stage in zip(self.branches, stages)
        ]
        feature = self.fuse(torch.cat(features[::-1], 1))
        return Heads(self.classifier(self.dropout(feature)), None, feature, stages[-1])
