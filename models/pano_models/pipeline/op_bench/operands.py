"""Random operands, scaled as a network's are: the values decide cache misses and denormals."""

import math

import torch
from torch import Tensor

from pano_models.pipeline.op_bench.catalogue import Shapes
from pano_models.pipeline.op_bench.peers import Arguments
from pano_models.pipeline.op_bench.request import Request


def _values(name: str, shapes: Shapes, generator: torch.Generator) -> Tensor:
    shape, device = shapes[name], generator.device
    if name == "target":
        return torch.randint(shapes["logits"][1], shape, generator=generator, device=device)
    if name == "mask":
        return torch.rand(shape, generator=generator, device=device)
    noise = torch.randn(shape, generator=generator, device=device)
    if name == "coords":  # A resize, with a pixel of jitter.
        height, width = shapes["image"][2:]
        noise[..., 0] += torch.linspace(0, width - 1, shape[2], device=device)
        noise[..., 1] += torch.linspace(0, height - 1, shape[1], device=device)[:, None]
        return noise
    scales = {
        "offset": 2,
        "weight": math.prod(shape[1:]) ** -0.5,
        "query": math.prod(shape[1:2]) ** -0.5,
        "x": math.prod(shape[2:]) ** -0.25,
    }
    return noise.mul_(scales.get(name, 1))


def _stored(name: str, values: Tensor, request: Request) -> Tensor:
    if name in ("coords", "target"):
        return values
    if request.channels_last and values.dim() == 4 and name != "weight":
        values = values.contiguous(memory_format=torch.channels_last)
    return values.to(getattr(torch, request.precision))


def empty(request: Request, device: torch.device) -> Arguments:
    """The op's arguments, without values."""
    tensors = {
        name: torch.empty(shape, dtype=torch.int64 if name == "target" else None, device=device)
        for name, shape in request.shapes.items()
    }
    return {name: _stored(name, each, request) for name, each in tensors.items()} | request.options


def draw(request: Request, device: torch.device) -> Arguments:
    generator = torch.Generator(device).manual_seed(0)
    return {
        name: _stored(name, _values(name, request.shapes, generator), request)
        for name in request.shapes
    } | request.options
