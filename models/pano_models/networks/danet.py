"""DANet (Fu et al., 2019), as the P2PDA release defines it."""

import torch
from torch import Tensor, nn

import pano_kernels as pk
from pano_kernels.nn.units import conv_bn_act
from pano_models.networks.resnet import ResNet
from pano_models.networks.segmenter import Heads, Segmenter

_WIDTH = 512
# Stride 8 computes stride 16's features at every place, so the two can share weights.
_STAGES = {
    16: ((1, 2, 2, 1), ((1,), (1,), (1,), (1, 2, 4))),
    8: ((1, 2, 1, 1), ((1,), (1,), (1, 2), (2, 4, 8))),
}


def _branch(attention: nn.Module) -> nn.Sequential:
    relu = nn.ReLU(inplace=True)
    return nn.Sequential(
        conv_bn_act(2048, _WIDTH, 3, relu), attention, conv_bn_act(_WIDTH, _WIDTH, 3, relu)
    )


class DANet(Segmenter):
    def __init__(self, num_classes: int, *, depth: int, stride: int, aux: bool) -> None:
        super().__init__(num_classes)
        strides, dilations = _STAGES[stride]
        self.encoder = ResNet(depth, strides, nn.ReLU(inplace=True), dilations)
        self.position = _branch(pk.nn.PositionAttention(_WIDTH))
        self.channel = _branch(pk.nn.ChannelAttention())
        self.dropout = nn.Dropout(0.1)
        self.classifier = nn.Conv2d(_WIDTH, num_classes, 1)
        self.aux_classifier = nn.Conv2d(_WIDTH, num_classes, 1) if aux else None

    def run(self, x: Tensor, aux: bool) -> Heads:
        backbone = self.encoder(x)[-1]
        position, channel = self.position(backbone), self.channel(backbone)
        main = self.classifier(self.dropout(position + channel))
        second = (
            self.aux_classifier(self.dropout(position)) if aux and self.aux_classifier else None
        )
        return Heads(main, second, torch.cat([position, channel], 1), backbone)
