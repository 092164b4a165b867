"""A plain `pip install`, from an sdist, run outside the checkout."""

import os
import subprocess
import sys

import pytest

from support.sanitized import ROOT

pytestmark = pytest.mark.release


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"TORCH_CUDA_ARCH_LIST": "7.5"}, "cpu: available"),
        ({"CXX": "absent"}, "neither GCC nor Clang"),
    ],
    ids=["compiler", "no_compiler"],
)
def test_installed_copy_runs_the_demo(environment, expected, tmp_path):
    def run(*command, **more):
        options = {"cwd": tmp_path, "env": {**os.environ, **more}, "text": True}
        return subprocess.check_output(command, stderr=subprocess.STDOUT, **options)

    run(sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path, ROOT)
    site, (sdist,) = tmp_path / "site", tmp_path.glob("*.tar.gz")
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-cache-dir",
        "--target",
        site,
        sdist,
        **environment,
    )
    where = run(
        sys.executable, "-c", "import pano_kernels; print(pano_kernels.__file__)", PYTHONPATH=site
    )
    assert where.startswith(str(site))
    assert (site / "pano_kernels" / "py.typed").exists()
    assert expected in run(site / "bin" / "pano", "info", PYTHONPATH=site)
    assert "deform_mlp" in run(site / "bin" / "pano", "demo", "--device", "cpu", PYTHONPATH=site)
