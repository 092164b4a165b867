"""The steps of `make gpu-check`, most valuable first, and the jobs of each."""

import shutil
import sys
from typing import NamedTuple

PYTEST = (sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", "--tb=short", "-Wignore")
_BACKENDS = "--backends=cuda,triton"
# The smallest tests that launch each kernel.
_EACH_KERNEL = (
    "tests/ops", "tests/inference", "-m", "not huge", "-k",
    "smallest_of_each_kind or argmax_special_values or first_of_equal_samples"
    " or labels_come_from_the_heaviest_camera"
    " or (fused_triton and not prologues and not whole_range and not bfloat16)",
)  # fmt: skip
_SUITE = (
    "tests/ops", "tests/inference",
    *(f"tests/models/test_{name}.py" for name in ("networks", "optimize", "pipeline_on_gpu")),
)  # fmt: skip

# The work that has a target, as patterns for the benchmarks' names.
_FRAME = r"cuda-trans4pass_tiny-float16-.*-forward-"
_STEP = r"cuda-trans4pass_tiny-step-.*-backward-"
_DEFORM = r"cuda-{}-.*nchw-\w+-(ours|torchvision)$"
_POSITION = r"cuda-{}-b1-.*nchw-\w+-(ours|sdpa.*)$"
_LAYERS, _ATTENTIONS = ("dpe64", "dmlp", "stem", "dpe320"), ("position3200", "position12800")
_WITH_TARGETS = (
    _FRAME, _STEP, *map(_DEFORM.format, _LAYERS), *map(_POSITION.format, _ATTENTIONS),
)  # fmt: skip


class Job(NamedTuple):
    name: str
    command: tuple[str, ...]
    needs_build: bool = True
    refusals: str = ""  # what a tool says of a device that it cannot serve
    missing: str = ""  # a program that it needs


def _shell(name, line):
    return Job(name, ("sh", "-c", line), needs_build=False)


def _sanitizer(tool):
    # Without torch's pool, each tensor has bounds of its own.
    command = ("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--tool", tool)
    command += ("--error-exitcode", "1", "--report-api-errors", "no")
    return Job(
        tool,
        (*command, *PYTEST, *_EACH_KERNEL, _BACKENDS),
        refusals="Device not supported|not supported on this|Failed to initialize",
        missing="" if shutil.which("compute-sanitizer") else "compute-sanitizer",
    )


def _parallel(workers):
    return (*PYTEST, f"-n{workers}", "--dist=worksteal")


def _timer(report, keywords):
    def timing(name, suite, pattern, needs_build=True):
        options = f"--select={pattern}", f"--report={report}", "--benchmark-quiet", "-k", keywords
        options += ("-Walways:optimize runs",)  # A time with unfused layers must say so.
        return Job(name, (*PYTEST, f"bench/test_{suite}.py", *options), needs_build)

    return timing


BUILD = Job("native", (sys.executable, "setup.py", "-q", "build_ext", "--inplace"), False)
_NVCC = _shell("nvcc", "${CUDA_HOME:+$CUDA_HOME/bin/}nvcc --version")
_GPU = _shell("gpu", "nvidia-smi --query-gpu=name,driver_version,compute_cap --format=csv,noheader")


def on_gpu(report, keywords, workers):
    """{step: its jobs}. Each contender that is slow to compile has a process of its own."""
    timing, rest = _timer(report, keywords), f"^(?!{'|'.join(_WITH_TARGETS)})cuda-"
    return {
        "build": [BUILD, _NVCC, _GPU],
        "smoke": [Job("kernels", (*_parallel(min(4, workers)), *_EACH_KERNEL, _BACKENDS))],
        "frames": [
            timing("compiled", "networks", f"{_FRAME}compiled$", needs_build=False),
            timing("compiled-half", "networks", f"{_FRAME}compiled-half$", needs_build=False),
            timing("ours", "networks", f"{_FRAME}ours"),
            timing("stream", "stream", "cuda-"),
        ],
        "training": [
            timing("compiled", "networks", f"{_STEP}compiled$", needs_build=False),
            timing("eager", "networks", f"{_STEP}(ours|plain)$"),
            timing("ours-compiled", "networks", f"{_STEP}ours-compiled$"),
        ],
        "ops": [
            *(timing(name, "deform", _DEFORM.format(name)) for name in _LAYERS),
            *(timing(name, "attention", _POSITION.format(name)) for name in _ATTENTIONS),
        ],
        "tests": [Job("suite", (*_parallel(max(1, workers - 3)), *_SUITE, _BACKENDS, "-m", ""))],
        "sanitizer": [_sanitizer("memcheck"), _sanitizer("racecheck")],
        "others": [
            *(timing(suite, suite, rest) for suite in ("remap", "upsample", "regions", "modules")),
            timing("trans4pass", "networks", f"{rest}trans4pass"),
            timing("networks", "networks", f"{rest}(?!trans4pass)"),
            *(
                timing(f"{suite}-{dtype}-{passes}", suite, f"{rest}.*{dtype}.*{passes}")
                for suite in ("deform", "attention")
                for dtype in ("float16", "float32")
                for passes in ("forward", "backward")
            ),
        ],
    }  # fmt: skip


def rehearsal(report, keywords, workers):
    """The same machinery without a GPU: on Triton's interpreter, the CUDA shim and the CPU."""
    timing = _timer(report, keywords)
    return {
        "build": [BUILD, _NVCC],
        "smoke": [
            Job("triton", (*PYTEST, *_EACH_KERNEL, "--backends=triton")),
            Job("shim", (*PYTEST, "tests/native/test_shim.py", "-m", "", "-k", "small_cases")),
        ],
        "ops": [timing("dmlp96", "deform", "cpu-dmlp96-.*nchw-.*-ours$")],
    }
