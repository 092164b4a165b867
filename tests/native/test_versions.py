"""Each version that the project says it supports, in an environment of its own."""

import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest

from support.sanitized import ROOT

pytestmark = pytest.mark.release
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
EXTRAS = PROJECT["project"]["optional-dependencies"]
NO_CUDA = {"CUDA_HOME": "absent"}


@pytest.fixture
def run(tmp_path):
    """Runs a command in a copy of the checkout that has never been built."""
    listed = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listed, cwd=ROOT, text=True).split("\0")[:-1]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)

    def run(*command, **environment):
        left_out = ("PYTHONPATH", "MAKEFLAGS", "TRITON_INTERPRET")
        inherited = {key: value for key, value in os.environ.items() if key not in left_out}
        result = subprocess.run(
            command, cwd=tmp_path, env=inherited | environment, text=True,
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        )  # fmt: skip
        assert result.returncode == 0, result.stdout[-6000:]
        return result.stdout

    yield run
    shutil.rmtree(tmp_path / ".venv", ignore_errors=True)  # Each takes gigabytes.


def python(version):
    if not (
        found := shutil.which(f"python{version}", path=os.environ.get("PANO_TEST_PYTHONS", ""))
    ):
        pytest.skip(f"PANO_TEST_PYTHONS has no folder with python{version}")
    return found


def at_their_minimum(requirements):
    return [each.replace(">=", "==") for each in requirements]


def test_every_stated_minimum(run):
    stated = [*PROJECT["build-system"]["requires"], *PROJECT["project"]["dependencies"]]
    stated += [each for name in EXTRAS.keys() - {"dev"} for each in EXTRAS[name]]
    tools = ["pytest", "pytest-xdist", "timm", "torchvision", "transformers", "tensorrt-rtx"]
    run(sys.executable, "-m", "venv", ".venv")
    run(".venv/bin/pip", "install", *at_their_minimum(stated), *tools)
    run(".venv/bin/pip", "install", "--no-build-isolation", "--no-deps", "-e", ".", **NO_CUDA)
    # This torch's Triton is older than our kernels need, so its tests skip.
    suite = "-q", "-n", "2", "--ignore=tests/native", "--ignore=tests/ops/test_triton.py"
    said = run(".venv/bin/pytest", *suite, OMP_NUM_THREADS="1")
    assert int(re.search(r"(\d+) passed", said)[1]) > 2000


def test_the_demo_needs_only_python_3_15(run, tmp_path):
    (programs := tmp_path / "programs").mkdir()
    (programs / "python3").symlink_to(python("3.15"))
    (programs / "python3.14").symlink_to(shutil.which("false"))
    said = run("make", "demo", PATH=f"{programs}{os.pathsep}{os.environ['PATH']}", **NO_CUDA)
    assert float(re.search(r"mIoU is ([\d.]+),", said)[1]) > 70
    assert "Python 3.15" in run(".venv/bin/pano", "info")
    run(".venv/bin/pip", "install", "--dry-run", ".[hub,opencv,train]")


def test_the_gpu_check_runs_uninstalled_on_a_gpu_hosts_python(run):
    run(python("3.12"), "-m", "venv", ".venv")
    host = "torch==2.11.*", "triton==3.6.*", "torchvision", "numpy<2.4", "safetensors", "pyyaml"
    host += "pillow", "rich", "typer"
    tools = "pytest", "pytest-benchmark", "pytest-xdist", "ninja", "pybind11", "setuptools"
    run(".venv/bin/pip", "install", *host, *tools)
    run("make", "gpu-check", "ARGS=--rehearse --seconds 1500", TORCH_CUDA_ARCH_LIST="9.0")
    # The rehearsal leaves out what only a GPU runs, which must at least import.
    gpu_only = "tests/ops", "tests/models/test_networks.py", "tests/models/test_optimize.py"
    gpu_only += "tests/inference", "tests/models/test_pipeline_on_gpu.py"
    for paths in (gpu_only, ["bench"]):
        run(".venv/bin/pytest", "-q", "--collect-only", *paths)
