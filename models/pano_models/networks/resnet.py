"""ResNet encoders, with the strides, dilations and activation that DANet and FANet choose."""

from collections.abc import Sequence

from torch import Tensor, nn

from pano_kernels.nn.units import conv_bn_act

BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, *branch: nn.Module) -> None:
        super().__init__()
        self.branch = nn.Sequential(*branch)
        changes = stride > 1 or inputs != outputs
        self.shortcut = conv_bn_act(inputs, outputs, 1, stride=stride) if changes else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.branch(x) + self.shortcut(x)
        return total.relu_()


def _basic(inputs: int, width: int, stride: int, dilation: int, activation: nn.Module) -> Block:
    first = conv_bn_act(inputs, width, 3, activation, stride=stride, dilation=dilation)
    return Block(inputs, width, stride, first, conv_bn_act(width, width, 3, dilation=dilation))


def _bottleneck(
    inputs: int, width: int, stride: int, dilation: int, activation: nn.Module
) -> Block:
    return Block(
        inputs, 4 * width, stride,
        conv_bn_act(inputs, width, 1, activation),
        conv_bn_act(width, width, 3, activation, stride=stride, dilation=dilation),
        conv_bn_act(width, 4 * width, 1),
    )  # fmt: skip


class ResNet(nn.Module):
    """Gives four stages' feature maps. A stage's `dilations` are its blocks'; the last repeats."""

    def __init__(
        self,
        depth: int,
        strides: Sequence[int],
        activation: nn.Module,
        dilations: Sequence[Sequence[int]] = ((1,),) * 4,
    ) -> None:
        super().__init__()
        self.depth = depth
        self.stem = conv_bn_act(3, 64, 7, activation, stride=2).append(nn.MaxPool2d(3, 2, 1))
        self.stages = nn.ModuleList()
        make, growth, inputs = (_bottleneck, 4, 64) if depth >= 50 else (_basic, 1, 64)
        for width, count, stride, rates in zip(
            (64, 128, 256, 512), BLOCKS[depth], strides, dilations
        ):
            stage = nn.Sequential()
            for index in range(count):
                rate = rates[min(index, len(rates) - 1)]
                stage.append(make(inputs, width, 1 if index else stride, rate, activation))
                inputs = growth * width
            self.stages.append(stage)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x: Tensor) -> list[Tensor]:
        x = self.stem(x)
        return [x := stage(x) for stage in self.stages]
