"""What `pano bench` prints."""

import numpy as np
from rich.console import Console
from rich.table import Column, Table

from pano_models.pipeline import bench, devices

_PERCENTILES = 50, 90, 99


def of_file(file: str, settings: bench.Settings) -> None:
    found = bench.of_file(file, settings)
    times = found.latencies_ms
    shown = (f"p{each} {np.percentile(times, each):.2f}" for each in _PERCENTILES)
    print(f"{file} ({found.inputs}) on {devices.describe(found.device)}, {len(times)} calls")
    print(f"{found.fps:.1f} FPS; latency in ms: {', '.join(shown)}, max {max(times):.2f}")


def of_networks(settings: bench.Settings) -> None:
    hardware = devices.describe(settings.device)
    title = "Image to labels at {}x{}, on {}".format(*settings.size_hw, hardware)
    columns = "Eager float32, ms", f"Optimized {settings.precision}, ms", "Speed-up", "FPS"
    numbers = (Column(each, justify="right") for each in columns)
    table = Table(Column("Network", no_wrap=True), *numbers, title=title)
    for name, eager, optimized in bench.of_networks(settings):
        row = eager, optimized, eager / optimized, 1000 / optimized
        table.add_row(name, *(f"{each:.1f}" for each in row))
    Console(markup=False).print(table)
