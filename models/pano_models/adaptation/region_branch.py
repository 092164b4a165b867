"""RCDAM's region branch. It serves training only, so it lives outside the model."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pano_kernels as pk
from pano_kernels.nn.units import resize
from pano_models.adaptation import regions
from pano_models.networks.danet import DANet
from pano_models.networks.erfnet import ERFNet
from pano_models.networks.fanet import FANet
from pano_models.networks.segmenter import Heads, Segmenter
from pano_models.training.method import Method

_EPS = 1e-5


class _ConvBnAct(nn.Module):
    """3×3, BatchNorm with a scale of |γ| + ε, and leaky ReLU. It serves only in training."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        self.scale, self.shift = (
            nn.Parameter(torch.ones(outputs)),
            nn.Parameter(torch.zeros(outputs)),
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu(
            F.batch_norm(
                self.conv(x), None, None, self.scale.abs() + _EPS, self.shift, True, eps=_EPS
            )
        )


def _attended(queries: Tensor, values: Tensor, scores: Tensor) -> Tensor:
    keys = values * scores.view(values.shape[2:]).to(values.dtype)
    return queries + pk.position_attention(queries, keys, values)


class RegionInteraction(nn.Module):
    """Representatives collect from all pixels, meet each other, and hand back what they found."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.features, self.final = _ConvBnAct(inputs, width), _ConvBnAct(2 * width, width)
        self.query, self.value, self.collect, self.interact, self.distribute = (
            _ConvBnAct(width, width) for _ in range(5)
        )

    def _one_image(self, query: Tensor, value: Tensor, found: regions.Regions) -> Tensor:
        chosen, scores = (
            value.flatten(2).index_select(2, found.representatives)[..., None],
            found.scores[found.representatives],
        )
        collected = self.collect(_attended(chosen, value, found.scores))
        met = self.interact(_attended(collected, collected, scores))
        return self.distribute(_attended(query, met, scores))

    def forward(self, x: Tensor, found: list[regions.Regions]) -> Tensor:
        features = self.features(x)
        context = map(
            self._one_image, self.query(features).split(1), self.value(features).split(1), found
        )
        return F.dropout2d(
            self.final(torch.cat([features, torch.cat(list(context))], 1)), 0.1, self.training
        )


def _classifier(inputs: int, outputs: int, deep: bool) -> nn.Module:
    if deep:  # as FANet's are
        return nn.Sequential(_ConvBnAct(inputs, 256), nn.Conv2d(256, outputs, 1, bias=False))
    return nn.Sequential(nn.Dropout(0.1), nn.Conv2d(inputs, outputs, 1))


def _halved(x: Tensor) -> Tensor:
    return F.avg_pool2d(x, 2, ceil_mode=True)


class RegionBranch(Method):
    """Puts region logits in the place of the `aux` head.

    DANet, FANet and ERFNet are tapped as in P2PDA. Any other network gives its main logits and its
    backbone's last stage, on the grid of the latter.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def build(self, model: Segmenter, heads: Heads) -> None:
        self._kind = type(model) if heads.aux is not None or isinstance(model, DANet) else None
        edge_inputs = inputs = heads.backbone.shape[1]
        if self._kind is DANet:
            edge_inputs = self.width = heads.feature.shape[1] // 2
        elif self._kind is FANet:
            edge_inputs = inputs = 256
        self.interaction = RegionInteraction(inputs, self.width)
        self.boundary = _classifier(edge_inputs, 2, self._kind is FANet)
        self.classifier = _classifier(self.width, heads.main.shape[1], self._kind is FANet)

    def heads(self, model: Segmenter, x: Tensor) -> Heads:
        taken: dict[nn.Module, Tensor] = {}
        tapped = [
            model.get_submodule(name)
            for name in ("classifier", "aux_classifier")
            if self._kind is FANet
        ]
        hooks = [
            each.register_forward_pre_hook(lambda module, inputs: taken.update({module: inputs[0]}))
            for each in tapped
        ]
        try:
            heads = model.heads(x)
        finally:
            for hook in hooks:
                hook.remove()
        return heads._replace(aux=self._region_logits(heads, *map(taken.__getitem__, tapped)))

    def _region_logits(self, heads: Heads, *fanet_inputs: Tensor) -> Tensor:
        if self._kind is DANet:
            both = torch.add(*heads.feature.chunk(2, 1))
            return self.classifier(
                self._interacted(heads.backbone, heads.main, self.boundary(both)) + both
            )
        if self._kind is FANet:
            fine, coarse = fanet_inputs
            return self.classifier(self._interacted(coarse, heads.main, self.boundary(fine)))
        edges = self.boundary(heads.backbone)
        if self._kind is ERFNet and heads.aux is not None:
            x, classes, edges = map(_halved, (heads.backbone, heads.aux, edges))
            return (self.classifier(self._interacted(x, classes, edges)) + classes) / 2
        return self.classifier(self._interacted(heads.backbone, heads.main, edges))

    def _interacted(self, x: Tensor, class_logits: Tensor, boundary_logits: Tensor) -> Tensor:
        if x.shape[2] * x.shape[3] < 2:
            raise ValueError("the images are too small for rcdam's regions; raise their size")
        classes, boundaries = (
            resize(each.float(), x.shape[2:]).softmax(1) for each in (class_logits, boundary_logits)
        )
        return self.interaction(
            x,
            [regions.construct(regions.affinity(*each)) for each in zip(classes, boundaries[:, 1])],
        )
