"""Choosing a backend, and what happens where one is missing."""

import json
import sys
import threading
import types
import warnings

import pytest
import torch

import pano_kernels as pk
from pano_kernels.ops._core import backends, native
from pano_kernels.ops.attention import portable_backend
from pano_kernels.ops.deform import portable_backend as portable_deform
from support import compare
from support.deform import random_conv
from support.every_op import CASES, every_case

GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def fresh_choices():
    def forget():
        for cached in (
            backends.choose,
            backends._warn_once,
            native._import,
            native.instruction_set,
        ):
            cached.cache_clear()

    forget()
    yield
    forget()


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, module = [], native.module

    class Recording:
        def __getattr__(self, name):
            if name not in ("DEVICE_TYPE", "instruction_sets", "prefer_large_pages", "run"):
                calls.append(name)
            return getattr(module("cpu"), name)

    monkeypatch.setattr(
        native, "module", lambda name: Recording() if name == "cpu" else module(name)
    )
    return calls


@every_case
def test_cpu_kernels_are_built_and_chosen(case, kernel_calls):
    """Other tests skip a backend that is missing, so this is what fails without it."""
    case.ours(**case.operands())
    assert kernel_calls


@pytest.mark.parametrize(
    ("inside", "after", "expected"),
    [("reference", "cpu", []), ("cpu", "reference", ["deform_forward", "deform_backward"])],
)
def test_backward_keeps_the_backend_of_its_forward(inside, after, expected, kernel_calls):
    case = CASES["mlp"]
    with pk.use_backend(inside):
        output = case.ours(
            **{name: each.requires_grad_() for name, each in case.operands().items()}
        )
    with pk.use_backend(after):
        output.sum().backward()
    assert kernel_calls == expected


@pytest.mark.compiler_stack
def test_compiled_code_follows_the_block(kernel_calls):
    function, x = (
        torch.compile(pk.channel_attention, backend="aot_eager", fullgraph=True),
        torch.randn(1, 2, 3, 4),
    )
    for name, expected in (("cpu", 2), ("reference", 2), ("auto", 4)):
        with pk.use_backend(name):
            function(x)
        assert len(kernel_calls) == expected


def test_a_block_ends_and_belongs_to_its_thread():
    seen = []
    with pytest.raises(KeyError), pk.use_backend("reference"):  # noqa: PT012
        thread = threading.Thread(target=lambda: seen.append(backends.requested()))
        thread.start()
        thread.join()
        raise KeyError
    assert [*seen, backends.requested()] == ["auto", "auto"]


@pytest.mark.parametrize(
    ("name", "dtype", "reason"),
    [
        ("cpu", torch.float64, "not torch.float64"),
        ("cuda", torch.float32, "not cpu tensors|not built"),
        ("triton", torch.float32, "has no kernel"),
    ],
)
def test_a_named_backend_never_substitutes(name, dtype, reason):
    with (
        pk.use_backend(name),
        pytest.raises(pk.BackendError, match=f"boundary_strength: .*{name}.*({reason})"),
    ):
        pk.boundary_strength(torch.ones(1, 3, 4, dtype=dtype))


def test_unknown_names(monkeypatch):
    with pytest.raises(ValueError, match="got 'gpu'"), pk.use_backend("gpu"):
        pass
    monkeypatch.setenv("PANO_KERNELS_ISA", "sse")
    with pytest.raises(ValueError, match="PANO_KERNELS_ISA"):
        native.instruction_set()


def test_instruction_set_can_be_capped(monkeypatch):
    monkeypatch.setenv("PANO_KERNELS_ISA", "baseline")
    assert native.instruction_set() == "baseline"


def test_unbuilt_checkout_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr(native, "_BUILD_RECORD", tmp_path / "absent.json")
    with pytest.raises(pk.BackendError, match="never built"):
        pk.channel_attention(torch.ones(1, 2, 3, 4))


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    (tmp_path / "build.json").write_text(json.dumps({"skipped": {"cpu": "there was no compiler"}}))
    monkeypatch.setattr(native, "_BUILD_RECORD", tmp_path / "build.json")
    return tmp_path / "build.json"


@pytest.mark.filterwarnings("ignore:pano_kernels runs on plain")
@pytest.mark.parametrize("seed", range(24))
def test_deformable_strips_without_a_compiler(seed, no_compiler, monkeypatch):
    monkeypatch.setitem(portable_deform.STRIP_BYTES, "cpu", (1, 30_000, 2**30)[seed % 3])
    case, layout = random_conv(seed), list(compare.LAYOUTS)[seed // 3 % 3]
    operands, dtype = case.operands(), torch.bfloat16 if seed > 20 else torch.float32
    wanted = None if seed % 2 else [list(operands)[seed // 2 % len(operands)]]
    compare.assert_matches(
        case.ours, case.oracle, operands, "cpu", dtype, layout=layout, wanted=wanted
    )


@pytest.mark.filterwarnings("ignore:pano_kernels runs on plain")
def test_offsets_that_are_not_finite_without_a_compiler(no_compiler):
    operands = CASES["wide"].operands()
    operands["offset"][0, 0, 0, :3] = torch.tensor([torch.nan, torch.inf, -1e30])
    with pk.use_backend("reference"):
        expected = CASES["wide"].ours(**operands)
    torch.testing.assert_close(CASES["wide"].ours(**operands), expected, equal_nan=True)


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's resource limits")
def test_without_a_compiler_a_layer_needs_less_memory_than_its_samples(no_compiler, run_python):
    code = f"""
    import pathlib, re, resource
    pk.ops._core.native._BUILD_RECORD = pathlib.Path({str(no_compiler)!r})
    x, offset = (torch.randn(1, n, 100, 512, requires_grad=True) for n in (64, 18))
    weight = torch.randn(64, 64, 3, 3, requires_grad=True)
    pk.deform_conv2d(x[..., :2, :], offset[..., :2, :], weight, padding=1).sum().backward()
    used = 1024 * int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1])
    resource.setrlimit(resource.RLIMIT_DATA, (used + 9 * x.nbytes, -1))
    pk.deform_conv2d(x, offset, weight, padding=1).sum().backward()
    """
    result = run_python(code, OMP_NUM_THREADS="1")
    assert result.returncode == 0, result.stderr


@every_case
def test_without_a_compiler_it_warns_once_and_is_right(case, no_compiler, monkeypatch):
    monkeypatch.setattr(portable_backend, "CHUNK_BYTES", 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compare.assert_matches(case.ours, case.oracle, case.operands(), "cpu")
        pk.upsample_argmax(torch.ones(1, 2, 3, 4), 5)
    assert [str(each.message).endswith("there was no compiler") for each in caught] == [True]


def pretend_gpu(monkeypatch, chip, probe_error):
    module = types.SimpleNamespace(
        DEVICE_TYPE="cuda", ARCHITECTURES="sm_75", probe=lambda index: probe_error
    )
    monkeypatch.setattr(native, "load_failure", lambda name: None)
    monkeypatch.setattr(native, "module", lambda name: module)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: chip)


@pytest.mark.parametrize(
    ("chip", "expected"),
    [((6, 1), "cuda"), ((7, 5), "cuda"), ((8, 0), "triton"), ((9, 0), "triton")],
)
def test_order_on_a_gpu(monkeypatch, chip, expected):
    monkeypatch.setattr(pytest.importorskip("triton"), "__version__", "3.6.0")
    pretend_gpu(monkeypatch, chip, None)
    assert backends.choose("op", ("cpu", "cuda", "triton"), "auto", GPU, torch.float32) == expected


def test_an_old_triton_leaves_the_gpu_to_cuda(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("triton"), "__version__", "3.5.0")
    pretend_gpu(monkeypatch, (9, 0), None)
    assert backends.choose("op", ("cuda", "triton"), "auto", GPU, torch.float32) == "cuda"


def test_gpu_that_the_build_missed_gets_one_warning(monkeypatch):
    pretend_gpu(monkeypatch, (6, 1), "no kernel image")
    calls = [(("cuda", "triton"), torch.half), (("cuda",), torch.half), (("cuda",), torch.float32)]
    with pytest.warns(RuntimeWarning, match="sm_75.*no kernel image.*CUDA_ARCH_LIST") as caught:
        chosen = {backends.choose("op", offered, "auto", GPU, dtype) for offered, dtype in calls}
    assert (chosen, len(caught)) == ({"reference"}, 1)


def test_importing_is_light(run_python):
    result = run_python(
        "import sys; print({'triton', 'PIL', 'pano_kernels._cuda'} & set(sys.modules))\n"
        "assert not torch.cuda.is_initialized()"
    )
    assert (result.returncode, result.stdout.strip()) == (0, "set()"), result.stderr


def test_kernels_run_in_a_forked_process(run_python):
    result = run_python(
        """
        import os, signal
        x = torch.randn(1, 16, 30, 40)
        expected = pk.position_attention(x, x, x).numpy()
        if not os.fork():
            signal.alarm(30)
            os._exit(int(abs(pk.position_attention(x, x, x).numpy() - expected).max() > 1e-5))
        print(os.wait()[1])
        """,
        OMP_NUM_THREADS="2",
    )
    assert result.stdout.strip() == "0", result.stderr
