"""Which GPUs the build targets, and that nvcc compiles the kernels for them."""

import os
import re
import subprocess
from pathlib import Path

import pytest

import build_native

NVCC_12 = [50, 61, 62, 70, 75, 80, 86, 89, 90, 100, 120]
NVCC_13 = NVCC_12[4:]


@pytest.mark.parametrize(
    ("asked", "present", "known", "expected"),
    [
        ("6.1;6.2 9.0a+PTX", [86], NVCC_12, "sm_61 sm_62 sm_90a compute_90a"),
        ("Pascal", [], NVCC_12, "sm_61 compute_61"),
        (None, [89, 61, 89], NVCC_12, "sm_61 sm_89 compute_89"),
        ("", [], NVCC_12, "sm_61 sm_70 sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"),
        (None, [61], NVCC_13, "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"),
    ],
)
def test_targets(asked, present, known, expected):
    assert build_native.choose_targets(asked, present, known) == expected.split()


def test_a_wrong_list_is_named():
    with pytest.raises(ValueError, match=r"TORCH_CUDA_ARCH_LIST.*'sm_61'"):
        build_native.parse_arch_list("sm_61")


@pytest.mark.parametrize(
    ("release", "targets"),
    [
        ("12", ["sm_61"]),
        pytest.param("12", ["sm_62"], marks=pytest.mark.release),
        pytest.param("13", ["sm_75", "sm_86", "sm_90", "sm_120"], marks=pytest.mark.release),
    ],
)
def test_nvcc_compiles_without_spills_or_half_arithmetic(release, targets, tmp_path):
    variable = f"PANO_TEST_NVCC_{release}"
    if not (nvcc := os.environ.get(variable)):
        pytest.skip(f"set {variable} to an nvcc {release}")
    assert f"release {release}." in subprocess.check_output([nvcc, "--version"], text=True)
    for source in build_native.cuda_sources():
        command = [*build_native.nvcc_command(nvcc, targets), "-Xptxas=-v", "-Werror=all-warnings"]
        result = subprocess.run(
            [*command, "-c", source, "-o", tmp_path / "k.o"], capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        assert set(re.findall(r"for '(sm_\d+)'", result.stderr)) == set(targets)
        # DMLP's 80 accumulators are fitted to Pascal's compiler, at two blocks a multiprocessor.
        most = 160 if (source.stem, release) == ("deform_layer", "13") else 64
        assert max(map(int, re.findall(r"(\d+) bytes spill stores", result.stderr))) <= most
        if release == "12":  # Pascal computes in half precision at 1/64 of the rate.
            tools = Path(nvcc).parent
            environment = {**os.environ, "NVDISASM_PATH": str(tools)}
            code = subprocess.check_output(
                [tools / "cuobjdump", "-sass", tmp_path / "k.o"], env=environment, text=True
            )
            assert "EXIT" in code
            assert not re.search(r"\bH(FMA|MUL)2", code)
