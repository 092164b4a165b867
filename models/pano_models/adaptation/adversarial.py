"""Alignment through a discriminator: SDAM on logits, ADAM on features, and Trans4PASS's warm-up."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from pano_models.adaptation.settings import Discriminators
from pano_models.networks.fanet import FANet
from pano_models.networks.segmenter import Heads, Segmenter
from pano_models.training.method import Context, Method, Step, View, weighted_mean

_SOURCE, _TARGET = 0.0, 1.0


class Discriminator(nn.Module):
    """Five convolutions that halve the size, of which the last `small_kernels` are 2×2, not 4×4."""

    def __init__(self, channels: int, settings: Discriminators, small_kernels: int) -> None:
        super().__init__()
        widths = [channels, *(settings.width << level for level in range(4)), 1]
        layers = [
            nn.Conv2d(widths[i], widths[i + 1], 4 if i < 5 - small_kernels else 2, 2, 1)
            for i in range(5)
        ]
        self.layers = nn.ModuleList(
            [*(map(spectral_norm, layers[:4]) if settings.spectral_norm else layers[:4]), layers[4]]
        )

    def forward(self, x: Tensor) -> Tensor:
        for index, layer in enumerate(self.layers):
            if 1 in x.shape[2:]:  # A small feature map has run out of rows or columns to halve.
                x = F.pad(x, (0, int(x.shape[3] == 1), 0, int(x.shape[2] == 1)))
            x = layer(F.leaky_relu(x, 0.2) if index else x)
        return x


class Adversarial(Method):
    """Pushes the panoramas' `tap` to pass for the source's, against a discriminator."""

    def __init__(
        self, tap: Literal["main", "aux", "feature"], factor: float, settings: Discriminators
    ) -> None:
        super().__init__()
        self.tap, self.factor, self.settings = tap, factor, settings

    def build(self, model: Segmenter, heads: Heads) -> None:
        channels = (heads.feature if self.tap == "feature" else heads.main).shape[1]
        small_kernels = 0 if self.tap != "feature" else 2 if isinstance(model, FANet) else 1
        self.discriminator = Discriminator(channels, self.settings, small_kernels)

    def optimiser(self, context: Context) -> torch.optim.Optimizer:
        lr = self.settings.stage_lrs.get(context.stage, self.settings.lr)
        return torch.optim.Adam(self.parameters(), lr, betas=(0.9, 0.99), fused=True)

    def _probabilities(self, view: View) -> Tensor:
        tapped = getattr(view.heads, self.tap)
        return (tapped if self.tap == "feature" else view.at_full_size(tapped)).softmax(1)

    def _error(self, probabilities: Tensor, domain: float, step: Step | None = None) -> Tensor:
        """With `step` they are the target's, and what no camera saw is as if outside them."""
        shown = (
            probabilities * step.share_seen(probabilities).to(probabilities.dtype)
            if step
            else probabilities
        )
        logits = self.discriminator(shown).float()
        loss = (
            F.mse_loss
            if self.settings.loss == "least_squares"
            else F.binary_cross_entropy_with_logits
        )
        errors = loss(logits, torch.full_like(logits, domain), reduction="none")
        return weighted_mean(errors, step.share_seen(logits)) if step else errors.mean()

    def losses(self, step: Step) -> dict[str, Tensor]:
        target = self._probabilities(step.panoramas)
        self.requires_grad_(False)
        fooling = self._error(target, _SOURCE, step)
        self.requires_grad_(True)
        telling = self._error(self._probabilities(step.source).detach(), _SOURCE) + self._error(
            target.detach(), _TARGET, step
        )
        return {
            f"adversarial_{self.tap}": self.factor * fooling,
            f"discriminator_{self.tap}": telling / 2,
        }
