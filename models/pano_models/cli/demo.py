"""What `pano demo` prints."""

from pathlib import Path

import torch
from rich.console import Console
from rich.table import Column, Table

from pano_models.pipeline import demo


def run(out: Path, device: torch.device) -> None:
    miou, (height, width), times = demo.run(out, device)
    titles = "Ours, ms", "Plain PyTorch, ms", "Speed-up"
    table = Table(f"On {device}, median", *(Column(each, justify="right") for each in titles))
    for name, (ours, theirs) in times.items():
        table.add_row(name, f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.1f}x")
    Console().print(table)
    size = f"{height}x{width}"
    print(f"Wrote {out}. The mIoU is {miou:.1f}, over the classes in this street, at {size}.")
    print("These weights know only the synthetic street, and are fit for nothing else.")
