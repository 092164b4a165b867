"""What `pano bench` prints. Each function also gives its part of the JSON report."""

import math
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from pano_models.pipeline import bench, devices
from pano_models.pipeline.op_bench import measurement
from pano_models.pipeline.op_bench.request import Request
from pano_models.timing import Summary

Report = dict[str, Any]

_CAPTION = "Medians, ± half the interquartile range"


def _table(subject: str, *columns: str, title: str | None = None) -> Table:
    numbers = (Column(each, justify="right") for each in columns)
    return Table(Column(subject, no_wrap=True), *numbers, title=title, caption=_CAPTION)


def _median(times: Summary, decimals: int) -> str:
    return f"{times.p50:.{decimals}f} ±{times.spread:.0%}"


def _result(name: str, implementation: str, times: Summary, **others: Any) -> Report:
    return {
        "name": name,
        "implementation": implementation,
        "pass": "forward",
        **others,
        "latency_ms": times._asdict(),
    }


def of_file(file: str, settings: bench.Settings) -> Report:
    found = bench.of_file(file, settings)
    times = Summary.of(found.latencies_ms)
    print(f"{file} ({found.inputs}) on {devices.describe(found.device)}, {times.calls} calls")
    print(
        f"{found.fps:.1f} FPS; latency in ms: p50 {_median(times, 2)}, p90 {times.p90:.2f}, "
        f"p99 {times.p99:.2f}, max {times.max:.2f}"
    )
    return {
        "kind": "file",
        "device": str(found.device),
        "settings": {"inputs": found.inputs, "batch_size": found.batch_size},
        "results": [_result(file, "file", times, fps=found.fps)],
    }


def of_networks(settings: bench.Settings) -> Report:
    hardware = devices.describe(settings.device)
    title = "Image to labels at {}x{}, on {}".format(*settings.size_hw, hardware)
    columns = "Eager float32, ms", f"Optimized {settings.precision}, ms", "Speed-up", "FPS"
    table = _table("Network", *columns, title=title)
    results: list[Report] = []
    for name, eager, optimized in bench.of_networks(settings):
        ratios = f"{eager.p50 / optimized.p50:.1f}", f"{1000 / optimized.p50:.1f}"
        table.add_row(name, _median(eager, 1), _median(optimized, 1), *ratios)
        results += _result(name, "eager", eager), _result(name, "optimized", optimized)
    Console(markup=False).print(table)
    return {
        "kind": "networks",
        "device": str(settings.device),
        "settings": {"size": settings.size_hw, "precision": settings.precision},
        "results": results,
    }


def of_op(request: Request, settings: bench.Settings) -> Report:
    timings, skipped = measurement.run(request, settings.device, settings.seconds)
    layout = "channels last" if request.channels_last else "contiguous"
    print(f"{request.op} in {request.precision}, {layout}, on {devices.describe(settings.device)}")
    shapes = {name: "x".join(map(str, each)) for name, each in request.shapes.items()}
    print(", ".join(f"{name} {each}" for name, each in (shapes | request.options).items()))

    ours, results = timings[0].passes, []
    table = _table("Pass", "Code", "ms", "Speed-up", "Difference")
    for name, own in ours.items():
        for implementation, passes, difference in timings:
            times, compared = passes[name], ["", ""]
            if difference is not None:
                compared = [f"{times.p50 / own.p50:.2f}x", f"{difference:.1e}"]
                difference = difference if math.isfinite(difference) else None  # JSON has no NaN.
            table.add_row(name, implementation, _median(times, 3), *compared)
            others = {"pass": name, "difference": difference}
            results.append(_result(request.op, implementation, times, **others))
        table.add_section()
    Console(markup=False).print(table)
    for implementation, cause in skipped.items():
        print(f"{implementation} is not timed: {cause}")
    return {
        "kind": "op",
        "device": str(settings.device),
        "settings": request._asdict(),
        "results": results,
        "skipped": skipped,
    }
