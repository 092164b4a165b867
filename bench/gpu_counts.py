"""Counts what the GPU kernels would do, without a GPU. docs/gpu-counts.md has the method.

Prints a table for each part, then the targets that are missed, which make the exit status 1.
"""

import argparse
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "gpu-counts.md"

LEAST_COALESCING = {r"(fused-)?dmlp .*": 0.7, r"rig\d uint8 nhwc": 0.7}
LONGEST_TRITON_LOOP = {("dpe64", "forward"): 200}
# Of the main loop.
LEAST_FMA_SHARE = {r"dmlp<.*|dpe<.*, 8>|feed_forward<4>": 0.6, "attention": 0.7}

Report = tuple[list[Sequence[object]], list[str]]  # a table's heading and rows; targets missed


def _targets(table: dict[str, float], name: str) -> list[float]:
    return [target for pattern, target in table.items() if re.fullmatch(pattern, name)]


def cuda() -> Report:
    import build_native
    from counts import cuda_kernels

    by_chip = {}
    for chip, variable in ((61, "PANO_TEST_NVCC_12"), (90, "PANO_TEST_NVCC_13")):
        if not (nvcc := os.environ.get(variable) or (chip > 61 and build_native.find_nvcc())):
            sys.exit(f"set {variable} to an nvcc {variable[-2:]}, which compiles for sm_{chip}")
        by_chip[chip] = cuda_kernels.count(nvcc, chip)
    columns = "loop", "FMAs", "registers", "stack"
    heading = ["Kernel", "Shared KB", *(f"sm_{c} {x}" for c in by_chip for x in columns)]
    rows, missed = [heading], []
    for name in sorted(by_chip[61]):
        row = [f"`{name}`", round(by_chip[61][name].shared_bytes / 1024)]
        for chip, kernels in by_chip.items():
            each = kernels[name]
            row += [each.loop, each.fmas, each.registers, each.stack_bytes]
            missed += [
                f"{name} on sm_{chip}: FMAs are {each.fmas / each.loop:.0%}, under {least:.0%}"
                for least in _targets(LEAST_FMA_SHARE, name)
                if each.fmas < least * each.loop
            ]
        # Types that are only copied, and bfloat16, would repeat their neighbours' rows.
        if not re.search(r"BFloat16|unsigned (short|int|long)|nothing", name):
            rows.append(row)
    return rows, missed


def triton() -> Report:
    from counts import triton_kernels

    heading = "Case", "Kernel", "Constants", "Warps", "Loop", "MMAs", "Registers", "Stack"
    rows, missed, unchecked = [(*heading, "Shared KB")], [], dict(LONGEST_TRITON_LOOP)
    for case, kernel, config, each in triton_kernels.count():
        tile = ", ".join(map(str, config.constants)), config.warps
        counts = each.loop, each.mmas, each.registers, each.stack_bytes
        row = f"`{case}`", f"`{kernel}`", *tile, *counts, round(each.shared_bytes / 1024)
        rows += [row] * (row not in rows)
        if each.loop > (most := unchecked.pop((case, kernel), each.loop)):
            missed.append(f"{case}: the loop of {kernel} has {each.loop} instructions, over {most}")
    return rows, missed + [f"{case} launches no {kernel}" for case, kernel in unchecked]


def coalescing() -> Report:
    from counts.coalescing import measure

    rows, missed = [("Case", "Type", "Layout", "Coalescing", "Warp loads", "Sectors")], []
    for name, each in measure(ROOT / "build" / "load-counts"):
        case, *operands = name.split()
        totals = f"{each.coalescing:.0%}", f"{each.loads:,}", f"{each.sectors:,}"
        rows.append((f"`{case}`", *operands, *totals))
        missed += [
            f"{name}: coalescing is {each.coalescing:.0%}, under {least:.0%}"
            for least in _targets(LEAST_COALESCING, name)
            if each.coalescing < least
        ]
    return rows, missed


PARTS = {each.__name__: each for each in (cuda, triton, coalescing)}


def markdown(heading: Sequence[object], *rows: Iterable[object]) -> str:
    lines = ["| " + " | ".join(map(str, each)) + " |\n" for each in (heading, *rows)]
    return "".join([lines[0], "|---" * len(heading) + "|\n", *lines[1:]])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="may be repeated")
    parser.add_argument("--write", action="store_true", help=f"update the tables in {PAGE.name}")
    options = parser.parse_args()
    sys.path[1:1] = [str(ROOT), str(ROOT / "tests")]
    os.environ |= {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    all_missed = []
    for part in options.only or PARTS:
        rows, missed = PARTS[part]()
        all_missed += missed
        print(table := markdown(*rows), flush=True)
        if options.write:
            before, marker, rest = PAGE.read_text("utf-8").partition(f"<!-- {part} -->\n")
            after = re.sub(r"\A(\|.*\n)*", "", rest)
            PAGE.write_text(before + marker + table + after, "utf-8")
    print("\n".join(f"Missed: {each}" for each in all_missed) or "Every target is met.")
    return bool(all_missed)


if __name__ == "__main__":
    sys.exit(main())
