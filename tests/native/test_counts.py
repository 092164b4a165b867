"""The helpers of bench/gpu_counts.py, on code whose counts are known."""

import subprocess

from counts import sass
from support import sanitized

# An outer loop from 0x10 to 0x90 around two inner ones, and a slow path that jumps back into it.
LISTING = """
    /*0000*/       FFMA R0, R1, R2, R0 ;       /* 0x0 */
    /*0010*/       MOV R1, c[0x0][0x20] ;
    /*0020*/       LDG.E R2, [R4] ;
    /*0030*/   @P0 BRA 0x20 ;
    /*0040*/   {   FFMA R0, R1, R2, R0 ;
    /*0050*/       LDG.E R2, [R4]   }
    /*0060*/       NOP ;
    /*0070*/  @!P1 EXIT ;
    /*0080*/  @!P0 BRA 0x40 ;
    /*0090*/   @P2 BRA 0x10 ;
    /*00a0*/       EXIT ;
    /*00b0*/       FFMA R0, R1, R2, R0 ;
    /*00c0*/       FFMA R0, R1, R2, R0 ;
    /*00d0*/       FFMA R0, R1, R2, R0 ;
    /*00e0*/       BRA 0x90 ;
    /*00f0*/       BRA 0xf0;
"""


def main_loop(listing):
    return [each.address for each in sass.main_loop(sass.parse(listing))]


def test_the_main_loop_has_the_most_work_of_its_own():
    assert main_loop(LISTING) == [0x40, 0x50, 0x70, 0x80]
    assert main_loop(LISTING.replace("LDG.E R2, [R4] ;", "HMMA.16816 R2, R4 ;")) == [0x20, 0x30]
    assert len(main_loop(LISTING.replace("BRA", "BRX"))) == 15


PROGRAM = r"""
#include <cstdio>
extern "C" void shim_take_load_totals(long long*);
alignas(32) float values[1024];
int main() {
  for (int stride : {0, 1, 2, 16}) {
    shim::run_grid(1, 64, [&] { __ldg(values + stride * threadIdx.x); });
    long long totals[3];
    shim_take_load_totals(totals);
    std::printf("%lld %lld %lld\n", totals[0], totals[1], totals[2]);
  }
}
"""


@sanitized.needs_gcc
def test_loads_sectors_and_bytes_of_two_warps(tmp_path):
    (source := tmp_path / "strides.cpp").write_text(PROGRAM)
    flags = ["-std=c++17", "-DSHIM_RECORDS_LOADS", f"-I{sanitized.SHIM}", "-includecuda_runtime.h"]
    sources = source, sanitized.FIBERS, sanitized.SHIM / "loads.cpp"
    subprocess.run(["g++", *flags, *sources, "-o", tmp_path / "strides"], check=True)
    printed = subprocess.check_output(tmp_path / "strides", text=True)
    assert printed.splitlines() == ["2 2 8", "2 8 256", "2 16 256", "2 64 256"]
