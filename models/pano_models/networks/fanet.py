"""FANet (Hu et al., 2020), as the P2PDA release defines it. Parts are named by their stride."""

import torch
from torch import Tensor, nn

import pano_kernels as pk
from pano_kernels.nn.units import conv_bn_act, resize
from pano_models.networks.resnet import ResNet
from pano_models.networks.segmenter import Heads, Segmenter


def _padded_conv(inputs: int, outputs: int, kernel: int) -> nn.Sequential:
    """Even a 1×1 one pads, so its result grows by a border: the published weights learnt that."""
    return conv_bn_act(inputs, outputs, kernel, nn.LeakyReLU(inplace=True), padding=1)


def _classifier(num_classes: int) -> nn.Sequential:
    return nn.Sequential(_padded_conv(256, 256, 3), nn.Conv2d(256, num_classes, 1, bias=False))


def _joined(coarse: Tensor, fine: Tensor) -> Tensor:
    return torch.cat([resize(coarse, fine.shape[2:]), fine], 1)


class FANet(Segmenter):
    def __init__(self, num_classes: int, *, depth: int, aux: bool, averaged: bool) -> None:
        super().__init__(num_classes)
        self.encoder = ResNet(depth, (2, 2, 2, 2), nn.LeakyReLU(inplace=True))
        self.attention = nn.ModuleList(
            pk.nn.FastAttention(each, averaged=averaged) for each in (64, 128, 256, 512)
        )
        self.up64, self.up32, self.up16 = (
            _padded_conv(each, each // 2, 1) for each in (512, 256, 128)
        )
        self.smooth32, self.smooth8 = _padded_conv(256, 128, 3), _padded_conv(64, 128, 3)
        self.classifier = _classifier(num_classes)
        self.smooth16 = _padded_conv(128, 128, 3) if aux else None
        self.aux_classifier = _classifier(num_classes) if aux else None

    def run(self, x: Tensor, aux: bool) -> Heads:
        stages = self.encoder(x)
        at8, at16, at32, at64 = (attend(each) for attend, each in zip(self.attention, stages))
        from64 = resize(self.up64(at64), at32.shape[2:])
        sum32 = at32 + from64
        sum16 = at16 + resize(self.up32(sum32), at16.shape[2:])
        sum8 = at8 + resize(self.up16(sum16), at8.shape[2:])
        context, second = self.smooth32(sum32), None
        main = self.classifier(_joined(context, self.smooth8(sum8)))
        if aux and self.aux_classifier and self.smooth16:
            second = self.aux_classifier(_joined(context, self.smooth16(sum16)))
        return Heads(main, second, torch.cat([from64, at32], 1), stages[-1])
