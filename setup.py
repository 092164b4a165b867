"""Builds the native modules; everything else is in pyproject.toml."""

import json
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).parent))
import build_native

COMPILER = build_native.find_compiler()
NVCC = build_native.find_nvcc()

SKIPPED = {}
if COMPILER is None:
    SKIPPED = dict.fromkeys(("cpu", "cuda"), "neither GCC nor Clang was found at installation")
elif NVCC is None:
    SKIPPED = {"cuda": "nvcc was not found at installation (on the path, or in CUDA_HOME)"}


class BuildKernels(build_ext):
    def run(self) -> None:
        for name in ("cpu", "cuda"):
            target = Path(self.get_ext_fullpath(f"pano_kernels._{name}"))
            work = Path("build", "native", sys.implementation.cache_tag, name)
            if name in SKIPPED:
                target.unlink(missing_ok=True)
            elif name == "cpu":
                build_native.build_cpu(COMPILER, target, work)
            else:
                build_native.build_cuda(COMPILER, NVCC, target, work)
        # Tells a build without a compiler from a checkout that was never built.
        target.parent.mkdir(parents=True, exist_ok=True)
        target.with_name("_build.json").write_text(json.dumps({"skipped": SKIPPED}))


setup(
    ext_modules=[Extension(f"pano_kernels._{name}", []) for name in ("cpu", "cuda")],
    cmdclass={"build_ext": BuildKernels},
)
