"""Reads each kernel's resources and main loop out of a cubin."""

import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

_TENSOR_CORES = "HMMA", "HGMMA", "IMMA", "IGMMA"
_FMAS = "FFMA", "HFMA2"
_GLOBAL_ACCESSES = "LDG", "LDGSTS", "RED", "REDG", "ATOMG"
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+\{?\s*(@!?U?P\w+\s+)?([A-Z]\w*)([^;}\n]*)")


class Instruction(NamedTuple):
    address: int
    predicated: bool
    opcode: str
    operands: str


class Counts(NamedTuple):
    loop: int  # instructions in the main loop, or in all of a kernel that has none
    fmas: int  # among those
    mmas: int
    registers: int
    stack_bytes: int  # a thread's, which is where registers spill
    shared_bytes: int  # static only


def parse(listing: str) -> list[Instruction]:
    return [
        Instruction(int(address, 16), bool(predicate), opcode, operands)
        for address, predicate, opcode, operands in _INSTRUCTION.findall(listing)
        if opcode != "NOP"
    ]


def _count(code: list[Instruction], opcodes: tuple[str, ...]) -> int:
    # Hopper also moves constants with HFMA2.MMA.
    return sum(each.opcode in opcodes and "-RZ, RZ" not in each.operands for each in code)


def _loops(code: list[Instruction]) -> list[range]:
    """The addresses that each backward branch spans."""
    exits = [each.address for each in code if each.opcode == "EXIT" and not each.predicated]
    ends = {}
    for each in code:
        if each.opcode == "BRA" and (target := re.search(r"0x(\w+)\s*$", each.operands)):
            start = int(target[1], 16)
            # A slow path that was moved past the kernel's end also jumps back.
            if start < each.address and not any(start < end < each.address for end in exits):
                ends[start] = each.address
    return [range(start, end + 1) for start, end in ends.items()]


def main_loop(code: list[Instruction]) -> list[Instruction]:
    """The loop with the most work outside its inner loops, or all the code if no loop has any.

    Work is tensor-core instructions, and failing those, FMAs and global loads and atomics.
    """
    loops = _loops(code)

    def work(span: range) -> tuple[int, int]:
        inner = [each for each in loops if each != span and each[0] in span and each[-1] in span]
        own = [x for x in code if x.address in span and not any(x.address in y for y in inner)]
        return _count(own, _TENSOR_CORES), _count(own, _FMAS + _GLOBAL_ACCESSES)

    whole = range(code[-1].address + 1)
    main = max(loops, key=work, default=whole)
    return [each for each in code if each.address in (main if any(work(main)) else whole)]


def read(cubin: Path, tools: Path) -> dict[str, Counts]:
    """By mangled name. `tools` is the folder of cuobjdump and nvdisasm."""

    def dump(option: str) -> str:
        environment = {**os.environ, "NVDISASM_PATH": str(tools)}
        command = [tools / "cuobjdump", option, cubin]
        return subprocess.check_output(command, env=environment, text=True)

    _, *parts = re.split(r"Function : (\S+)", dump("-sass"))
    listings, counts = dict(zip(parts[::2], parts[1::2])), {}
    pattern = r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)"
    for name, *resources in re.findall(pattern, dump("-res-usage")):
        loop = main_loop(parse(listings[name]))
        arithmetic = _count(loop, _FMAS), _count(loop, _TENSOR_CORES)
        counts[name] = Counts(len(loop), *arithmetic, *map(int, resources))
    return counts
