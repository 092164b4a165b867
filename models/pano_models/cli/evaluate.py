"""What `pano evaluate` parses and prints."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from pano_models.evaluation import Protocol
from pano_models.evaluation.plot import polar
from pano_models.evaluation.scores import describe_lacking
from pano_models.io import images
from pano_models.io.results import check_png
from pano_models.pipeline.evaluate import score
from pano_models.sizes import parse_size


def protocol_of(
    size: str | None, scales: str, flip: bool, wrap: bool, offset_deg: float, max_pixels: int
) -> Protocol:
    try:
        parsed = tuple(map(float, scales.split(",")))
    except ValueError:
        raise ValueError(f"--scales must be numbers with commas, got {scales!r}") from None
    return Protocol(
        parse_size("--size", size) if size else None,
        parsed,
        flip,
        wrap,
        offset_deg / 360,
        max_pixels,
    )


def _shown(*values: float | None) -> list[str]:
    return ["–" if each is None else f"{each:.1f}" for each in values]


def _print_tables(report: dict[str, Any]) -> None:
    whole = Table("Class", "IoU", "Accuracy", "Pixels", title=report["protocol"]["data"])
    for name, each in report["classes"].items():
        whole.add_row(name, *_shown(each["iou"], each["accuracy"]), f"{each['pixels']:,}")
    whole.add_section()
    whole.add_row("mIoU, pixel accuracy", *_shown(report["miou"], report["pixel_accuracy"]))
    directions = report["directions"]
    around = Table("IoU", *map(str, range(len(directions))), title="Directions, from left to right")
    for name in report["classes"]:
        around.add_row(name, *_shown(*(each["classes"][name]["iou"] for each in directions)))
    around.add_section()
    for title, key in (("mIoU", "miou"), ("Pixel accuracy", "pixel_accuracy")):
        around.add_row(title, *_shown(*(each[key] for each in directions)))
    Console(markup=False).print(whole, around)
    if report["lacking"]:
        print(describe_lacking(report))


def run(
    weights: str, sources: Sequence[str], split: str, protocol: Protocol, device: torch.device, *,
    classes: str | None, class_map: Path | None, plot: Path | None, as_json: bool, precision: str,
    calibration: Sequence[Path] | None,
) -> None:  # fmt: skip
    comment = check_png("--plot", plot, "plot") if plot else ""
    scores, report = score(
        weights, sources, split, protocol, device,
        classes=classes, class_map=class_map, precision=precision, typical=calibration,
    )  # fmt: skip
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        _print_tables(report)
    if plot:
        images.write(polar(scores, protocol.direction_offset), plot, comment)
