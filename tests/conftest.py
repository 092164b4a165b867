import contextlib
import os
import subprocess
import sys
import textwrap
import zlib
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"

import pano_kernels as pk
from pano_kernels.ops._core import native

TARGETS = ("reference", "cpu-baseline", "cpu-avx2", "cpu-avx512", "cuda", "triton")
_LACKS_COMPILER_STACK = torch.__version__ < "2.10" and sys.version_info >= (3, 14)


class Backend(NamedTuple):
    name: str
    device: str

    @property
    def emulated(self):
        return self.name in ("cuda", "triton") and self.device == "cpu"


def pytest_addoption(parser):
    parser.addoption("--native-modules", help="a folder of _cpu.so or _cuda.so to test instead")
    parser.addoption("--backends", help=f"test only these, comma-separated, of {TARGETS}")
    parser.addoption("--stand-in-gpu", action="store_true", help="tensors that only report cuda")


def pytest_configure(config):
    if folder := config.getoption("--native-modules"):
        pk.__path__.insert(0, folder)
    if config.getoption("--stand-in-gpu"):
        from support import stand_in_gpu

        (stack := contextlib.ExitStack()).enter_context(stand_in_gpu.installed())
        config.add_cleanup(stack.close)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    if wanted := config.getoption("--backends"):
        prefixes = tuple(wanted.split(","))
        items[:] = [item for item in items if _target(item).startswith(prefixes)]
    # The long builds come first, where idle workers neither wait for them nor repeat them.
    items.sort(key=lambda item: item.path.parent.name != "native")
    for item in items:
        is_interpreted = _target(item) == "triton" and not torch.cuda.is_available()
        is_drawn = zlib.crc32(item.name.encode()) % 3 == 0
        if is_interpreted and item.get_closest_marker("sampled") and not is_drawn:
            item.add_marker(pytest.mark.release)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("compiler_stack") and _LACKS_COMPILER_STACK:
            reason = "on Python 3.14, torch 2.9 has no Dynamo or opcheck, and pickles no fx graph"
            item.add_marker(pytest.mark.skip(reason=reason))


def _target(item):
    """A GPU test that names no backend counts among those of cuda."""
    named = getattr(item, "callspec", None) and item.callspec.params.get("backend")
    return named or ("cuda" if item.get_closest_marker("gpu") else "")


@pytest.fixture(params=TARGETS)
def backend(request, monkeypatch):
    """Runs the test under each backend, on a GPU where there is one and the backend uses it."""
    name, _, instruction_set = request.param.partition("-")
    device = "cuda" if name in ("cuda", "triton") and torch.cuda.is_available() else "cpu"
    if reason := pk.backend_status(device)[name]:
        covered = name == "cuda" and device == "cpu"
        pytest.skip("no GPU; tests/native runs this on the shim" if covered else reason)
    if instruction_set:
        if instruction_set not in native.module("cpu").instruction_sets():
            pytest.skip(f"this CPU lacks {instruction_set}")
        monkeypatch.setattr(native, "instruction_set", lambda: instruction_set)
        # A kernel must not depend on what its workspace held.
        monkeypatch.setattr(native, "_workspace", lambda floats: torch.full([floats], torch.nan))
    if name == "triton":
        from pano_kernels.ops._core import triton_launch
        from support import interpreter

        triton_launch.forget_launches()
        for owner, call in interpreter.CALLS.items():
            monkeypatch.setattr(owner, "__call__", call)
        # Compiling every configuration for every test takes too long; test_triton.py has them all.
        if not request.node.get_closest_marker("tuned"):
            first = lambda kernel, layer: kernel.candidates(layer)[:1]  # noqa: E731
            monkeypatch.setattr(triton_launch.Kernel, "configs", first)
    with pk.use_backend(name):
        yield Backend(name, device)


@pytest.fixture
def stand_in_pascal(request):
    """For tests of whole networks: the stand-in then runs them without Triton's interpreter."""
    with contextlib.ExitStack() as stack:
        if request.config.getoption("--stand-in-gpu"):
            from support import stand_in_gpu

            stack.enter_context(stand_in_gpu.as_chip(stand_in_gpu.runtime.PASCAL))
        yield


@pytest.fixture
def real_gpu(request):
    """For what the stand-in does not model: tensor cores, races, and other libraries' GPU code."""
    if request.config.getoption("--stand-in-gpu"):
        pytest.skip("needs a real GPU")


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def run_python():
    """Runs code in a new process that has imported torch and this process's pk."""

    def run(code, **environment):
        start = f"import torch, pano_kernels as pk\npk.__path__[:] = {list(pk.__path__)}\n"
        command = [sys.executable, "-c", start + textwrap.dedent(code)]
        environment = {**os.environ, **environment}
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)

    return run


@pytest.fixture(scope="session")
def shared():
    """The folder that holds oracle/ and data/."""
    folder = os.environ.get("PANO_TEST_DATA")
    if not folder:
        pytest.skip("set PANO_TEST_DATA to the folder that holds oracle/ and data/")
    return Path(folder)


@pytest.fixture
def pano(monkeypatch, capsys):
    """Runs the command in this process, and gives its exit status and all that it printed."""
    from pano_models import cli  # The GPU check runs where typer may be missing.

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["pano", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        captured = capsys.readouterr()
        return exit.value.code, f"{captured.out}{captured.err}{exit.value.code or ''}"

    return run
