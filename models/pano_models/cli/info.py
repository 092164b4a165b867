"""`pano info`."""

import platform
from collections.abc import Iterator

import torch

import pano_kernels as pk
from pano_kernels.ops._core import native
from pano_kernels.ops.fused import packing
from pano_models.pipeline.machine import installed_versions

_INT8 = {
    packing.INT8: "no instructions, so bytes are widened",
    packing.INT8_IN_16_BITS: "products of bytes, summed in 16 bits",
    packing.INT8_BY_DOT_PRODUCT: "dot products (VNNI or NEON's)",
}
_PASCAL_ADVICE = (
    "Pascal needs torch 2.14 or older in its cu126 build, CUDA 12.9 or older to build the kernels, "
    "cuDNN 9.10 or older, and TensorRT 8.6.1 or older."
)


def _backends(device: str, names: tuple[str, ...]) -> Iterator[str]:
    status = pk.backend_status(device)
    for name in (*names, "reference"):
        yield f"  {name}: {f'unavailable: {status[name]}' if status[name] else 'available'}"


def describe() -> Iterator[str]:
    python, cuda = platform.python_version(), torch.version.cuda or "none"
    yield f"pano-kernels {pk.__version__}, Python {python}, {platform.platform()}"
    triton = installed_versions(["triton"]).get("triton", "not installed")
    yield f"torch {torch.__version__} (CUDA {cuda}), Triton {triton}"
    if native.load_failure("cpu"):
        yield f"CPU: {platform.machine()}"
    else:
        kernels = native.module("cpu")
        threads = (
            f"{torch.get_num_threads()} threads" if kernels.THREADED else "1 thread (no OpenMP)"
        )
        usable = ", ".join(kernels.instruction_sets())
        yield f"CPU: instruction set {native.instruction_set()} (of {usable}), {threads}"
        yield f"  bfloat16: {'AVX512-BF16' if packing.has_bfloat16() else 'no instructions'}"
        yield f"  int8: {_INT8[packing.int8_operands()]}"
    yield from _backends("cpu", ("cpu",))

    failure = native.load_failure("cuda")
    yield f"CUDA kernels: {failure or 'built for ' + native.module('cuda').ARCHITECTURES}"
    if not torch.cuda.is_available():
        cause = "torch sees no GPU" if torch.version.cuda else "this torch was built without CUDA"
        yield from ("GPU: none", f"  triton: unavailable: {cause}", f"  cuda: unavailable: {cause}")
        return
    for index in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(index)
        yield f"GPU {index}: {torch.cuda.get_device_name(index)}, sm_{major}{minor}"
        yield from _backends(f"cuda:{index}", ("triton", "cuda"))
        if major == 6:
            yield f"  {_PASCAL_ADVICE} This torch has {' '.join(torch.cuda.get_arch_list())}."
