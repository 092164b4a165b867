"""ERFNet (Romera et al., 2018). Odd sizes round up, and the logits are cropped to the image."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pano_models.networks.segmenter import Heads, Segmenter

_EPS = 1e-3


class Down(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv, self.norm = (
            nn.Conv2d(inputs, outputs - inputs, 3, 2, 1),
            nn.BatchNorm2d(outputs, _EPS),
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(
            self.norm(torch.cat([self.conv(x), F.max_pool2d(x, 2, ceil_mode=True)], 1)), True
        )


class Up(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv, self.norm = (
            nn.ConvTranspose2d(inputs, outputs, 3, 2, 1, 1),
            nn.BatchNorm2d(outputs, _EPS),
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.norm(self.conv(x)), True)


class Factorised(nn.Module):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.vertical = nn.Conv2d(width, width, (3, 1), 1, (dilation, 0), (dilation, 1))
        self.horizontal = nn.Conv2d(width, width, (1, 3), 1, (0, dilation), (1, dilation))
        self.norm = nn.BatchNorm2d(width, _EPS)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.horizontal(self.vertical(x).relu_()))


class Block(nn.Module):
    def __init__(self, width: int, dilation: int = 1, drop: float = 0.0) -> None:
        super().__init__()
        self.pair1, self.pair2 = Factorised(width, 1), Factorised(width, dilation)
        self.dropout = nn.Dropout2d(drop)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.dropout(self.pair2(self.pair1(x).relu_())), True)


class ERFNet(Segmenter):
    def __init__(self, num_classes: int, *, aux: bool) -> None:
        super().__init__(num_classes)
        self.stem = Down(3, 16)
        self.encoder = nn.Sequential(
            Down(16, 64),
            *(Block(64, 1, 0.03) for _ in range(5)),
            Down(64, 128),
            *(Block(128, dilation, 0.3) for dilation in (2, 4, 8, 16) * 2),
        )
        self.decoder = nn.Sequential(
            Up(128, 64), Block(64), Block(64), Up(64, 16), Block(16), Block(16)
        )
        self.classifier = nn.ConvTranspose2d(16, num_classes, 2, 2)
        self.aux_classifier = nn.Conv2d(128, num_classes, 1) if aux else None

    def run(self, x: Tensor, aux: bool) -> Heads:
        encoded = self.encoder(self.stem(x))
        main = self.classifier(self.decoder(encoded))[..., : x.shape[2], : x.shape[3]]
        second = self.aux_classifier(encoded) if aux and self.aux_classifier else None
        return Heads(main, second, encoded, encoded)
