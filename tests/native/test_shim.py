"""The unchanged CUDA kernels and launch code, on the CPU shim under AddressSanitizer and UBSan."""

import pytest

import build_native
from support import sanitized

pytestmark = sanitized.needs_gcc
SMALL_CASES = "--backends=cuda", "tests/ops/test_every_op.py", "-k", "smallest"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("shim")


@pytest.mark.release
def test_small_cases(folder):
    sanitized.build_shim(folder)
    sanitized.assert_passes(sanitized.run_tests(folder, *SMALL_CASES), at_least=8)


def test_the_whole_suite(folder):
    sanitized.build_shim(folder)
    sanitized.assert_passes(
        sanitized.run_tests(folder, "--backends=cuda", "tests/ops"), at_least=250
    )


@pytest.mark.release
def test_an_exported_network_on_the_plugins(folder):
    sanitized.build_shim(folder)
    arguments = "-m", "release", "tests/ops/test_exported_plugins.py"
    sanitized.assert_passes(sanitized.run_tests(folder, *arguments), at_least=1)


@pytest.mark.parametrize(
    ("header", "original", "planted", "symptom"),
    [
        (
            "copy.cuh",
            "predicates[i] = e.pixel < copy.pixels",
            "predicates[i] = e.pixel <= copy.pixels + 64",
            "heap-buffer-overflow",
        ),
        pytest.param(
            "copy.cuh", "  __syncthreads();\n", "", "AssertionError", marks=pytest.mark.release
        ),
        pytest.param(
            "upsample.cuh",
            "  __syncthreads();\n",
            "  if (threadIdx.x < 32) __syncthreads();\n",
            "divergent barrier",
            marks=pytest.mark.release,
        ),
    ],
    ids=["overread", "missing_barrier", "divergent_barrier"],
)
def test_planted_faults_are_caught(folder, tmp_path, header, original, planted, symptom):
    source = (build_native.SOURCES / "cuda" / header).read_text()
    assert source.count(original) == 1
    (tmp_path / "cuda").mkdir()
    (tmp_path / "cuda" / header).write_text(source.replace(original, planted))
    sanitized.build_shim(folder, edited_headers=tmp_path)
    result = sanitized.run_tests(folder, *SMALL_CASES)
    assert result.returncode != 0
    assert symptom in result.stdout + result.stderr
