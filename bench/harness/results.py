"""The JSON report that the suites and the GPU check add to as they go."""

import json
from pathlib import Path

from harness import jobs
from pano_kernels.files import atomic_write


def read(path):
    path = Path(path)
    return json.loads(path.read_text()) if path.exists() else {"version": 1, "benchmarks": {}}


def update(path, section, entries):
    """Add entries to a section. Several processes may do so at once."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with jobs.locked(Path(path).parent):
        report = read(path)
        report.setdefault(section, {}).update(entries)
        _write(path, report)


def _write(path, report):
    """One entry a line, so that git shows what changed."""

    def lines(value):
        if not isinstance(value, dict):
            return json.dumps(value)
        rows = (f"  {json.dumps(key)}: {json.dumps(row)}" for key, row in value.items())
        return "{\n" + ",\n".join(rows) + "\n }"

    text = ",\n".join(f" {json.dumps(key)}: {lines(value)}" for key, value in report.items())
    with atomic_write(Path(path)) as temporary:
        temporary.write_text("{\n" + text + "\n}\n")
