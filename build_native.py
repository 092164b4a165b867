"""Compiles csrc/ into Python modules with ninja. Used by setup.py, and by the sanitizer tests."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import ninja
import pybind11

SOURCES = Path(__file__).resolve().parent / "csrc"

_DISPATCHER = SOURCES / "cpu" / "core" / "dispatch.cpp"

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
X86_VARIANTS = {
    "avx2": _AVX2,
    "avx512": [*_AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"],
}
_HOST_FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wno-unknown-pragmas"]
MATH_FLAGS = ["-ffp-contract=fast", "-fno-math-errno"]
_DEFAULT_CHIPS = (61, 70, 75, 80, 86, 90, 100, 120)
_CHIP_FAMILIES = {
    "Pascal": "6.1+PTX",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}


class Unit(NamedTuple):
    """One object file: its name, its source, and the command that compiles it."""

    name: str
    source: Path
    command: Sequence[str]


def _output(*command: str) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None


def find_compiler() -> list[str] | None:
    """The command for GCC or Clang: $CXX if set, else the first on the path."""
    if sys.platform == "win32":
        return None
    named = [shlex.split(os.environ["CXX"])] if os.environ.get("CXX") else []
    for command in named or [["c++"], ["g++"], ["clang++"]]:
        if "__GNUC__" in (_output(*command, "-dM", "-E", "-x", "c++", os.devnull) or ""):
            return command
    return None


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    if home:
        return shutil.which("nvcc", path=str(Path(home, "bin")))
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def parse_arch_list(text: str) -> list[str]:
    """The code to make, such as sm_61 and compute_90, for a value of TORCH_CUDA_ARCH_LIST."""
    for family, versions in _CHIP_FAMILIES.items():
        text = text.replace(family, versions)
    targets = []
    for entry in re.findall(r"[^;,\s]+", text):
        if not (match := re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)):
            raise ValueError(
                f"TORCH_CUDA_ARCH_LIST: expected entries like 6.1 or 9.0+PTX, got {entry!r}"
            )
        chip = match[1] + match[2]
        targets += [f"sm_{chip}", f"compute_{chip}"] if match[3] else [f"sm_{chip}"]
    return list(dict.fromkeys(targets))


def choose_targets(asked: str | None, present: Sequence[int], known: Sequence[int]) -> list[str]:
    """What the user asked for, else the GPUs present, else the common chips that nvcc knows."""
    if asked and asked.strip():
        return parse_arch_list(asked)
    chips = sorted(set(present)) if present and set(present) <= set(known) else []
    chips = chips or sorted({*_DEFAULT_CHIPS, *present} & set(known))
    return [*(f"sm_{chip}" for chip in chips), f"compute_{chips[-1]}"]


def _cuda_targets(nvcc: str) -> list[str]:
    gpus = _output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader") or ""
    present = [int(major + minor) for major, minor in re.findall(r"(\d+)\.(\d)", gpus)]
    known = [int(chip) for chip in re.findall(r"_(\d+)", _output(nvcc, "--list-gpu-arch") or "")]
    return choose_targets(os.environ.get("TORCH_CUDA_ARCH_LIST"), present, known)


def _has_openmp(compiler: Sequence[str]) -> bool:
    # On macOS a second OpenMP runtime beside torch's aborts the process.
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.cpp")
        source.write_text("#include <omp.h>\nint main() { return omp_get_thread_num(); }")
        built = _output(*compiler, "-fopenmp", str(source), "-o", str(Path(folder, "probe")))
    return built is not None and sys.platform != "darwin"


def host_command(compiler: Sequence[str], flags: Sequence[str] = ()) -> list[str]:
    return [*compiler, *_HOST_FLAGS, f"-I{SOURCES}", *flags]


def binding(name: str, command: Sequence[str], **strings: str) -> Unit:
    """The pybind11 side of a module, with `strings` defined as macros."""
    headers = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_paths()["include"]]
    macros = [f'-D{macro}="{value}"' for macro, value in strings.items()]
    return Unit(
        "binding", SOURCES / "bindings" / f"{name}.cpp", [*command, "-O1", *headers, *macros]
    )


def link(units: Sequence[Unit], linker: Sequence[str], target: Path, work: Path) -> None:
    """Build `units` in `work`, where later builds reuse them, and link them into `target`."""

    def shell(words: Sequence[str]) -> str:
        return shlex.join(words).replace("$", "$$")

    def path(value: Path) -> str:
        return re.sub(r"([$ :])", r"$\1", str(value))

    lines = [
        "rule compile\n  command = $compiler -MD -MF $out.d -c $in -o $out\n  depfile = $out.d",
        f"rule link\n  command = {shell(linker)} -shared $in -o $out",
        "build module: link " + " ".join(f"{unit.name}.o" for unit in units),
        *(
            f"build {unit.name}.o: compile {path(unit.source)}\n  compiler = {shell(unit.command)}"
            for unit in units
        ),
    ]
    work.mkdir(parents=True, exist_ok=True)
    (work / "build.ninja").write_text("\n".join(lines) + "\n")
    subprocess.run([shutil.which("ninja") or Path(ninja.BIN_DIR, "ninja"), "-C", work], check=True)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)  # Writing over a loaded library would crash its process.
    shutil.copy(work / "module", target)


def cpu_sources() -> list[Path]:
    """Those that are compiled for each instruction set."""
    return sorted(set((SOURCES / "cpu").rglob("*.cpp")) - {_DISPATCHER})


def build_cpu(compiler: Sequence[str], target: Path, work: Path, flags: Sequence[str] = ()) -> None:
    """Compile the kernels once for each instruction set, behind one dispatcher."""
    flags = [*flags, *(["-fopenmp"] if _has_openmp(compiler) else [])]
    command = host_command(compiler, flags)
    is_x86 = platform.machine() in ("x86_64", "AMD64")
    variants = {"baseline": [], **(X86_VARIANTS if is_x86 else {})}
    units = [binding("cpu", command), Unit("dispatch", _DISPATCHER, command)]
    # Of a standard library function that several share, the linker keeps the first: the baseline's.
    for variant, instructions in variants.items():
        compile = [*command, *instructions, *MATH_FLAGS, f"-DPANO_ISA={variant}"]
        units += [Unit(f"{variant}_{each.stem}", each, compile) for each in cpu_sources()]
    undefined = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    link(units, [*compiler, *flags, *undefined], target, work)


def cuda_sources() -> list[Path]:
    return sorted((SOURCES / "cuda").glob("*.cu"))


def c_api_sources() -> list[Path]:
    return sorted((SOURCES / "c_api").glob("*.cu"))


def nvcc_command(nvcc: str, targets: Sequence[str]) -> list[str]:
    return [
        nvcc, "-std=c++11", "-O3", "-lineinfo", f"-I{SOURCES}", "-Wno-deprecated-gpu-targets",
        "-Xcompiler=-fPIC,-fvisibility=hidden",
        *(f"-gencode=arch=compute_{each.partition('_')[2]},code={each}" for each in targets),
    ]  # fmt: skip


def build_cuda(compiler: Sequence[str], nvcc: str, target: Path, work: Path) -> None:
    """The CUDA runtime is linked statically, so the module does not depend on torch's.

    The module also exports the C API, which is how tests reach that on a GPU.
    """
    targets, sources = _cuda_targets(nvcc), [*cuda_sources(), *c_api_sources()]
    units = [Unit(each.stem, each, nvcc_command(nvcc, targets)) for each in sources]
    macros = {"PANO_DEVICE_TYPE": "cuda", "PANO_ARCHITECTURES": " ".join(targets)}
    units.append(binding("cuda", host_command(compiler), **macros))
    link(units, [nvcc, "-Wno-deprecated-gpu-targets"], target, work)
