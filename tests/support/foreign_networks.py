"""torchvision's and timm's networks, with random weights that all matter."""

import pytest
import torch

from support import lively

SEGMENTERS = (
    "lraspp_mobilenet_v3_large",
    "deeplabv3_mobilenet_v3_large",
    "deeplabv3_resnet50",
    "fcn_resnet50",
)
BACKBONES = (
    "resnet18", "resnext50_32x4d", "regnety_008", "densenet121", "hrnet_w18_small",
    "mobilenetv2_100", "efficientnet_b0", "convnext_tiny", "pvt_v2_b0",
    "swin_tiny_patch4_window7_224", "vit_tiny_patch16_224",
)  # fmt: skip
NAMES = SEGMENTERS + BACKBONES
_ANY_SIZE = {"vit": {"dynamic_img_size": True}, "swin": {"strict_img_size": False}}


def create(name):
    """A segmentation network gives logits at full size, and a backbone its last feature map."""
    torch.manual_seed(0)
    if name in SEGMENTERS:
        models = pytest.importorskip("torchvision.models")
        module = models.get_model(name, weights_backbone=None, num_classes=19, aux_loss=False)
        for key, gains in module.named_parameters():
            if key.endswith("bn3.weight"):  # As after training; else rounding errors explode.
                gains.data.fill_(0.2)
    else:
        options = _ANY_SIZE.get(name.partition("_")[0], {})
        module = pytest.importorskip("timm").create_model(
            name, num_classes=0, global_pool="", **options
        )
    return lively.enliven(module, torch.randn(4, 3, 96, 128))
