import pytest

import build_native
from pano_kernels.ops._core import native
from support import sanitized

SUITES = (
    "every_op",
    "deform",
    "attention",
    "upsample",
    "remap",
    "stitch",
    "boundary",
    "fused",
    "fused_int8",
    "on_cpu",
)


@sanitized.needs_gcc
@pytest.mark.release
@pytest.mark.parametrize("variant", native.module("cpu").instruction_sets())
def test_the_kernels_run_clean_under_sanitizers(variant, tmp_path):
    sanitized.build_cpu(tmp_path, variant, build_native.X86_VARIANTS.get(variant, []))
    assert b"__asan_report" in (tmp_path / "_cpu.so").read_bytes()
    files = (f"tests/ops/test_{name}.py" for name in SUITES)
    sanitized.assert_passes(
        sanitized.run_tests(tmp_path, f"--backends=cpu-{variant}", *files), at_least=250
    )
