"""Our ops inside a torchvision ResNet: deformable convolutions across the seam, and attention."""

import torch
import torchvision
from torch import nn

import pano_kernels as pk


def deformable(conv: nn.Conv2d) -> pk.nn.DeformablePatchEmbed:
    """It starts as the same convolution but for the seam, so pretrained weights stay of use."""
    layer = pk.nn.DeformablePatchEmbed(
        conv.in_channels, conv.out_channels, 3, conv.stride[0], wrap=True
    )
    layer.conv.load_state_dict({"weight": conv.weight, "bias": torch.zeros(conv.out_channels)})
    return layer


resnet = torchvision.models.resnet18(weights=None)
for block in (*resnet.layer3, *resnet.layer4):
    block.conv1 = deformable(block.conv1)
encoder = list(resnet.children())[:-2]
model = nn.Sequential(*encoder, pk.nn.PositionAttention(512), nn.Conv2d(512, 2, 1))

images = torch.randn(2, 3, 128, 256)
truth = (torch.arange(128) >= 64).long()[:, None].expand(2, 128, 256)  # sky above, ground below
optimiser = torch.optim.AdamW(model.parameters(), 3e-4)
for step in range(8):
    loss = pk.upsample_cross_entropy(model(images), truth)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    print(f"step {step}: loss {loss.item():.3f}")

labels = pk.upsample_argmax(model(images), (128, 256))
print(f"{(labels == truth).float().mean():.0%} of the labels are right")
