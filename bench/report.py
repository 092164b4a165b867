"""Prints a report of the benchmarks as Markdown tables, with the targets that each row misses."""

import argparse
import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from harness import chart, results, targets
from pano_kernels.files import atomic_write

_SECTIONS = {
    "Deformable ops": r"stem|dpe|dmlp|dcn",
    "Attention": r"(position|encoder|channel|fast)\d",
    "Output ops": r"argmax|loss",
    "Remapping and stitching": r"remap|nearest|rig\d|view",
    "Regions": r"boundary|regions",
    "Training steps": r".*-step",
    "Networks in int8": r"(?!any-).*-int8",
    "Other libraries' networks in int8": r".*-int8",
    "Networks": r"trans4pass|segformer|danet|fanet|erfnet|enet",
    "Other libraries' networks": r"any-",
    "The command": r"segment|stream|help|first|import",
    "Modules": r"",
}


def _section(case):
    return next(title for title, pattern in _SECTIONS.items() if re.match(pattern, case))


def _ms(seconds):
    return f"{1e3 * seconds:,.0f}" if seconds >= 1 else f"{1e3 * seconds:.3g}"


def works_of(report):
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
        "Eager": _ms(rows["ours-eager"]["median"]) if "ours-eager" in rows else "",
        "Compiled": _ms(rows["ours-compiled"]["median"]) if "ours-compiled" in rows else "",
        "Engine": _ms(rows["ours-engine"]["median"]) if "ours-engine" in rows else "",
        "Peers": ", ".join(f"{row['who']} {_ms(row['median'])}" for row in others),
        "Speed-up": f"{others[0]['median'] / ours['median']:.2f}" if others else "",
        "Errors": ", ".join(
            f"{row['who']} {row['error']:.1%}"
            for row in (ours, *others)
            if "error" in row and (row is ours or "int8" in row["who"])
        ),
        "In a graph": "",
        "Roofline": _ms(ours["roofline"]) if "roofline" in ours else "",
        "Extra MB": f"{max(0, ours['peak'] - ours['results']) / 1e6:.0f}" if "peak" in ours else "",
        "Plain's MB": f"{(rows['plain']['peak'] - ours['results']) / 1e6:.0f}"
        if "plain" in rows
        else "",
        "Misses": ", ".join(name for name, holds in targets.verdicts(work, works) if not holds),
    }
    if others and all("graph" in row for row in (ours, *others)):
        cells["In a graph"] = f"{min(row['graph'] for row in others) / ours['graph']:.2f}"
    return cells


def _table(lines):
    columns = [name for name in lines[0] if any(line[name] for line in lines)]
    rows = [columns, ["---"] * len(columns), *([line[name] for name in columns] for line in lines)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def markdown(report):
    works, parts = works_of(report), []
    for device, metadata in report.get("machine", {}).items():
        versions = ", ".join(
            f"{name} {value}" for name, value in metadata.items() if name != "hardware"
        )
        parts += [f"# Results on {metadata['hardware']}", f"{versions}. Times are medians in ms."]
        sections = {title: [] for title in _SECTIONS}
        order = list(dict.fromkeys(rows["ours"]["case"] for rows in works.values()))
        for work in sorted(works, key=lambda work: order.index(works[work]["ours"]["case"])):
            if (ours := works[work]["ours"])["device"] == device:
                sections[_section(ours["case"])].append(_line(work, works))
        for title, lines in sections.items():
            parts += [f"## {title}", _table(lines)] if lines else []
    return "\n\n".join(parts)


def comparison(report, earlier):
    """Our own rows in both, from the greatest slowdown to the greatest gain."""
    new, old = works_of(report), works_of(earlier)
    times = {
        work: (old[work]["ours"]["median"], new[work]["ours"]["median"])
        for work in new
        if work in old
    }
    if not times:
        sys.exit("the two reports have no benchmark in common")
    ordered = sorted(times.items(), key=lambda item: item[1][0] / item[1][1])
    return _table(
        [
            {
                "Work": work,
                "Before": _ms(before),
                "Now": _ms(now),
                "Change": f"{now / before - 1:+.0%}",
            }
            for work, (before, now) in ordered
        ]
    )


def _verdicts(works):
    """For each target, how many rows meet it, and which do not."""
    found = {}
    for work, rows in works.items():
        for target, holds in targets.verdicts(work, works):
            found.setdefault((_section(rows["ours"]["case"]), target), []).append(
                (rows["ours"]["case"], holds)
            )

    def missed(rows):
        cases = list(dict.fromkeys(case for case, holds in rows if not holds))
        return ", ".join(cases) if len(cases) <= 12 else "Most; see the results"

    return _table(
        [
            {
                "Target": f"{family}: {name}",
                "Rows that meet it": f"{sum(holds for _, holds in rows)} of {len(rows)}",
                "Cases with a miss": missed(rows),
            }
            for (family, name), rows in found.items()
        ]
    )


def write_docs(paths, folder):
    """A page of results for each report, the summary in performance.md, and the README's chart."""
    reports, page = {path.stem: results.read(path) for path in paths}, folder / "performance.md"
    works = {work: rows for each in reports.values() for work, rows in works_of(each).items()}
    start, end = "<!-- verdicts -->\n", "<!-- end of verdicts -->"
    head, _, rest = page.read_text("utf-8").partition(start)
    pages = {page: f"{head}{start}{_verdicts(works)}\n{rest[rest.index(end) :]}"}
    pages |= {
        folder / f"results-{name}.md": f"{markdown(each)}\n" for name, each in reports.items()
    }
    pages[folder / "speed.svg"] = chart.svg(works)
    for path, text in pages.items():
        with atomic_write(path) as temporary:
            temporary.write_text(text, "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=argparse.FileType())
    parser.add_argument(
        "--against", type=argparse.FileType(), help="compare with an earlier report"
    )
    parser.add_argument(
        "--docs", action="store_true", help="rewrite the manual from it and the reports beside it"
    )
    options = parser.parse_args()
    given = results.read(options.report.name)
    if options.docs:
        write_docs(
            sorted(Path(options.report.name).parent.glob("*.json")),
            Path(__file__).resolve().parents[1] / "docs",
        )
    else:
        print(
            comparison(given, results.read(options.against.name))
            if options.against
            else markdown(given)
        )
