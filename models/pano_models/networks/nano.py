"""A network on DPE and DMLP that trains in minutes on a CPU: for the demo, and to try things on."""

from torch import Tensor, nn

import pano_kernels as pk
from pano_kernels.nn.units import conv_bn_act, resize
from pano_models.networks.segmenter import IMAGENET, Heads, Segmenter


class Mixer(nn.Module):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.fixed = conv_bn_act(width, width, 3, nn.ReLU(), dilation=dilation)
        self.moving = nn.Sequential(
            pk.nn.DeformableMLP(width, width), nn.BatchNorm2d(width), nn.GELU()
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.fixed(x)
        return x + self.moving(x)


class Nano(Segmenter):
    preprocessing = IMAGENET

    def __init__(self, num_classes: int, *, width: int) -> None:
        super().__init__(num_classes)
        wide = 2 * width
        self.encoder = nn.ModuleList(
            [
                nn.Sequential(
                    pk.nn.DeformablePatchEmbed(3, width, 3, 2), nn.BatchNorm2d(width), nn.GELU()
                ),
                nn.Sequential(conv_bn_act(width, wide, 3, nn.ReLU(), stride=2), Mixer(wide, 1)),
                nn.Sequential(
                    conv_bn_act(wide, wide, 3, nn.ReLU(), stride=2), Mixer(wide, 2), Mixer(wide, 4)
                ),
            ]
        )
        self.narrow, self.smooth = (
            conv_bn_act(wide, width, 3, nn.ReLU()),
            conv_bn_act(width, width, 3, nn.ReLU()),
        )
        self.classifier = nn.Conv2d(width, num_classes, 1)

    def run(self, x: Tensor, aux: bool) -> Heads:
        at2, at4, at8 = [x := stage(x) for stage in self.encoder]
        feature = self.narrow(at4 + resize(at8, at4.shape[2:]))
        main = self.classifier(self.smooth(at2 + resize(feature, at2.shape[2:])))
        return Heads(main, None, feature, at8)
