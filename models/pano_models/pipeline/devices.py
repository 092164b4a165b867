"""Chooses the device."""

import re

import torch

from pano_models.errors import OptionError


def choose(name: torch.device | str | None) -> torch.device:
    """By default a GPU, if there is one."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", str(name)):
        raise OptionError(f"`device` must be cpu, cuda or cuda:N, got {str(name)!r}")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise OptionError(f"`device` is {name}, but torch sees {torch.cuda.device_count()} GPUs")
    return device


def is_on(actual: torch.device, wanted: torch.device) -> bool:
    return actual.type == wanted.type and wanted.index in (None, actual.index)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"the CPU, {torch.get_num_threads()} threads"
