"""Prints a report of the benchmarks as Markdown tables, with the targets that each row misses."""

import argparse
import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from harness import results, targets

_SECTIONS = {
    "Deformable ops": r"stem|dpe|dmlp|dcn",
    "Attention": r"(position|encoder|channel|fast)\d",
    "Output ops": r"argmax|loss",
    "Remapping and stitching": r"remap|nearest|rig\d|view",
    "Regions": r"boundary|regions",
    "Modules, networks and the command": r"",
}


def _ms(seconds):
    return f"{1e3 * seconds:,.0f}" if seconds >= 1 else f"{1e3 * seconds:.3g}"


def _works(report):
    """{work: {contender: row}}. Both of our layouts face each peer's better one."""
    works = {}
    for key, row in report["benchmarks"].items():
        works.setdefault(key.removesuffix(f"-{row['who']}"), {})[row["who"]] = row
    for work, rows in works.items():
        other = works.get(
            re.sub("nchw|nhwc", lambda m: "nhwc" if m[0] == "nchw" else "nchw", work), {}
        )
        for row in targets.peers(other):
            rows[row["who"]] = min(row, rows.get(row["who"], row), key=lambda each: each["median"])
    return {work: rows for work, rows in works.items() if "ours" in rows}


def _line(work, works):
    rows = works[work]
    ours, others = rows["ours"], sorted(targets.peers(rows), key=lambda row: row["median"])
    cells = {
        "Case": f"{ours['case']}, b{ours['batch']} {ours['dtype']} {ours['layout']}",
        "Pass": "both" if ours["backward"] else "forward",
        "Ours": f"{_ms(ours['median'])} ±{ours['iqr'] / ours['median'] / 2:.0%}",
        "CUDA backend": _ms(rows["ours-cuda"]["median"]) if "ours-cuda" in rows else "",
        "Peers": ", ".join(f"{row['who']} {_ms(row['median'])}" for row in others),
        "Speed-up": f"{others[0]['median'] / ours['median']:.2f}" if others else "",
        "In a graph": "",
        "Floor": _ms(ours["floor"]) if "floor" in ours else "",
        "Extra MB": f"{max(0, ours['peak'] - ours['results']) / 1e6:.0f}" if "peak" in ours else "",
        "Misses": ", ".join(
            targets.misses(work, rows, works.get(work.replace("backward", "forward")))
        ),
    }
    if others and all("graph" in row for row in (ours, *others)):
        cells["In a graph"] = f"{min(row['graph'] for row in others) / ours['graph']:.2f}"
    return cells


def _table(lines):
    columns = [name for name in lines[0] if any(line[name] for line in lines)]
    rows = [columns, ["---"] * len(columns), *([line[name] for name in columns] for line in lines)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def markdown(report):
    works, parts = _works(report), []
    for device, facts in report.get("machine", {}).items():
        versions = ", ".join(
            f"{name} {value}" for name, value in facts.items() if name != "hardware"
        )
        parts += [f"# Results on {facts['hardware']}", f"{versions}. Times are medians in ms."]
        sections = {title: [] for title in _SECTIONS}
        order = list(dict.fromkeys(rows["ours"]["case"] for rows in works.values()))
        for work in sorted(works, key=lambda work: order.index(works[work]["ours"]["case"])):
            if (ours := works[work]["ours"])["device"] == device:
                title = next(
                    title for title, pattern in _SECTIONS.items() if re.match(pattern, ours["case"])
                )
                sections[title].append(_line(work, works))
        for title, lines in sections.items():
            parts += [f"## {title}", _table(lines)] if lines else []
    return "\n\n".join(parts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=argparse.FileType())
    print(markdown(results.read(parser.parse_args().report.name)))
