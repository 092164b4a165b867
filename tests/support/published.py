"""Checkpoints in the published layouts, with the oracle's stand-in weights."""

import json
import runpy

import numpy as np
import torch

TRANS4PASS = (
    "trans4pass_tiny",
    "trans4pass_small",
    "trans4pass_plus_tiny",
    "trans4pass_plus_small",
)
P2PDA = ("danet", "fanet", "erfnet", "enet")


def state_dict(shared, name):
    folder = shared / "oracle"
    gains = folder / f"{name}.gains.json"
    values = runpy.run_path(str(folder / "weights.py"))["fill"](
        json.loads((folder / f"{name}.keys.json").read_text()),
        gains=json.loads(gains.read_text()) if gains.exists() else None,
    )
    return {key: torch.from_numpy(value) for key, value in values.items()}


def outputs(shared, name):
    with np.load(shared / "oracle" / f"{name}.npz") as arrays:
        return {key: torch.from_numpy(value) for key, value in arrays.items()}


def saved(content, folder, name="checkpoint.pth"):
    torch.save(content, folder / name)
    return folder / name


def assert_agrees(actual, expected):
    assert actual.shape == expected.shape
    assert (actual.detach().cpu() - expected).abs().max() <= 1e-4 * expected.abs().max()
