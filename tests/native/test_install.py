"""Each way to install runs the demo in a clean environment, outside the checkout."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import build_native
from support.sanitized import ROOT

pytestmark = pytest.mark.release
OTHER_TORCH = "2.13.0"
NO_CUDA = {"CUDA_HOME": "absent"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("elsewhere")

    def run(*command, **environment):
        inherited = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        options = {"cwd": folder, "env": {**inherited, **environment}, "text": True}
        result = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
        )
        assert result.returncode == 0, result.stdout[-4000:]
        return result.stdout

    return run


@pytest.fixture(scope="module")
def built(run, tmp_path_factory):
    """The sdist, and the wheel that is made from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, TORCH_CUDA_ARCH_LIST="7.5")
    return {"sdist": next(folder.glob("*.tar.gz")), "wheel": next(folder.glob("*.whl"))}


@pytest.fixture(scope="module")
def clean(run, tmp_path_factory):
    """The programs of an environment that starts with nothing but another torch than ours."""
    assert not torch.__version__.startswith(OTHER_TORCH)
    run(sys.executable, "-m", "venv", folder := tmp_path_factory.mktemp("venv"))
    run(folder / "bin" / "pip", "install", f"torch=={OTHER_TORCH}")
    return folder / "bin"


def assert_demo_runs(run, *pano, **environment):
    said = run(*pano, "demo", "--device", "cpu", **environment)
    assert float(re.search(r"mIoU is ([\d.]+),", said)[1]) > 70


@pytest.mark.parametrize(
    ("source", "environment", "expected"),
    [
        ("wheel", {}, "cpu: available"),
        ("sdist", NO_CUDA, "cpu: available"),
        (f"git+file://{ROOT}", NO_CUDA, "cpu: available"),
        ("sdist", {"CXX": "absent"}, "neither GCC nor Clang"),
    ],
    ids=["wheel", "sdist", "git", "no_compiler"],
)
def test_a_fresh_install(source, environment, expected, run, built, clean):
    run(clean / "pip", "uninstall", "--yes", "pano-kernels")
    run(clean / "pip", "install", "--no-cache-dir", built.get(source, source), **environment)
    site = Path(
        run(clean / "python", "-c", "import pano_kernels as pk; print(pk.__file__)")
    ).parents[1]
    assert site.is_relative_to(clean.parent)
    for name in ("pano_kernels/py.typed", "pano_models/py.typed", "pano_models/recipes/demo.yaml"):
        assert (site / name).exists()
    info = run(clean / "pano", "info")
    assert expected in info
    assert f"torch {OTHER_TORCH}" in info
    assert_demo_runs(run, clean / "pano")


def test_the_same_wheel_serves_our_torch(run, built, tmp_path):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, built["wheel"])
    code = "import pano_kernels as pk; print(pk.__file__, pk.backend_status()['cpu'])"
    assert run(sys.executable, "-c", code, PYTHONPATH=tmp_path).split() == [
        str(tmp_path / "pano_kernels" / "__init__.py"),
        "None",
    ]
    assert_demo_runs(run, sys.executable, "-m", "pano_models", PYTHONPATH=tmp_path)


@pytest.mark.parametrize(
    "source", sorted((build_native.SOURCES / "cpu").rglob("*.cpp")), ids=lambda each: each.stem
)
def test_the_cpu_kernels_compile_for_aarch64(source, run, tmp_path):
    if not (compiler := os.environ.get("PANO_TEST_AARCH64_CXX")):
        pytest.skip("set PANO_TEST_AARCH64_CXX to a cross-compiler")
    command = build_native.host_command(
        [compiler], ["-fopenmp", "-Werror", "-Wno-psabi", "-DPANO_ISA=baseline"]
    )
    run(*command, "-c", source, "-o", tmp_path / "k.o")
    assert (tmp_path / "k.o").read_bytes()[18] == 183  # ELF's number for AArch64
