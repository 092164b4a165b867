"""Trans4PASS and Trans4PASS+ (Zhang et al., 2022), as their released code defines them."""

import torch
from torch import Tensor, nn

import pano_kernels as pk
from pano_kernels.nn.units import resize
from pano_models.networks import mit
from pano_models.networks.layers import depthwise, recomputed
from pano_models.networks.segmenter import IMAGENET, Heads, Segmenter

_WIDTH = 128


class Activated(nn.Sequential):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer, nn.BatchNorm2d(_WIDTH), nn.GELU())

    def forward(self, input: Tensor) -> Tensor:
        layer, norm, activation = self
        return activation(norm(recomputed(input, layer)))


def _token_mixer() -> nn.Sequential:
    return Activated(pk.nn.DeformableMLP(_WIDTH, _WIDTH))


class Branch(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.embed = Activated(pk.nn.DeformablePatchEmbed(inputs, _WIDTH))
        self.first_mixer, self.second_mixer = _token_mixer(), _token_mixer()
        self.channel_mixer, self.output = mit.Linear(_WIDTH, _WIDTH), mit.Linear(_WIDTH, _WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x)
        x = x + self.first_mixer(x) + self.second_mixer(x)
        return self.output(x + self.channel_mixer(x))


class ChannelMixer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = mit.Linear(_WIDTH, _WIDTH), mit.Linear(_WIDTH, _WIDTH)
        self.depthwise, self.gamma = depthwise(_WIDTH), nn.Parameter(torch.ones(_WIDTH))
        self.squeeze, self.excite = (
            nn.Conv2d(_WIDTH, _WIDTH // 4, 1),
            nn.Conv2d(_WIDTH // 4, _WIDTH, 1),
        )
        self.apply(mit.initialise)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.gamma)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        x = self.second(x + self.depthwise(x) * self.gamma[:, None, None])
        gate: Tensor = self.excite(self.squeeze(x.mean((2, 3), keepdim=True)).relu())
        return x * gate.sigmoid()


class PlusBranch(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.embed = Activated(pk.nn.DeformablePatchEmbed(inputs, _WIDTH))
        self.pool_norm = nn.GroupNorm(1, _WIDTH)
        self.pool = nn.AvgPool2d(3, 1, 1, count_include_pad=False)
        self.channel_mixer1, self.channel_mixer2 = ChannelMixer(), ChannelMixer()
        self.token_mixer = _token_mixer()

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x)
        x = recomputed(x, self.channel_mixer1) + recomputed(x, self.pool_norm, self.pool)
        return recomputed(x, self.channel_mixer2) + self.token_mixer(x)


class Trans4PASS(Segmenter):
    preprocessing = IMAGENET
    smallest_side = mit.SMALLEST_SIDE

    def __init__(self, size: mit.Size, plus: bool, num_classes: int) -> None:
        super().__init__(num_classes)
        self.encoder = mit.MixTransformer(size, deformable_stem=True, eps=1e-6)
        self.branches = nn.ModuleList(
            (PlusBranch if plus else Branch)(each) for each in size.widths
        )
        self.classifier = nn.Conv2d(_WIDTH, num_classes, 1)

    def run(self, x: Tensor, aux: bool) -> Heads:
        stages = self.encoder(x)
        feature, *coarser = (branch(stage) for branch, stage in zip(self.branches, stages))
        for each in coarser:
            feature = feature + resize(each, feature.shape[2:])
        return Heads(self.classifier(feature), None, feature, stages[-1])
