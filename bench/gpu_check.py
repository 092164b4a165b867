"""Builds, tests, sanitizes and times the GPU kernels, offline, adding each step to a JSON report.

With --rehearse it needs no GPU: the tests run on Triton's interpreter and the CUDA shim.
"""

import argparse
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # The project need not be installed.
from harness import results  # noqa: E402

PYTEST = [
    sys.executable,
    "-m",
    "pytest",
    "-q",
    "-p",
    "no:cacheprovider",
    "--tb=short",
    "-W",
    "ignore",
]
SMALL_CASES = "test_smallest_of_each_kind"
_REFUSALS = re.compile(r"Device not supported|not supported on this|Failed to initialize", re.I)


class Check:
    def __init__(self, report, seconds, environment):
        self.report, self.environment = report, environment
        self.deadline = time.monotonic() + seconds
        self.failed = False

    def record(self, name, status, **metadata):
        print(
            f"{name}: {status}", metadata.get("log", "") if status != "passed" else "", flush=True
        )
        self.failed |= status not in ("passed", "skipped")
        results.update(self.report, "steps", {name: {"status": status, **metadata}})

    @contextlib.contextmanager
    def running(self, name, command, share=1.0, refusals=None):
        """Run a step beside the block, for at most a share of the time that is left."""
        start = time.monotonic()
        end = start + share * (self.deadline - start)
        with tempfile.TemporaryFile("w+") as log:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=self.environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                yield
                status = "failed" if process.wait(max(0, end - time.monotonic())) else "passed"
            except subprocess.TimeoutExpired:
                status = "timed out"
                process.send_signal(signal.SIGINT)  # pytest then reports what it has.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(5)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            log.seek(0)
            text = log.read().strip()
        if status == "failed" and refusals and refusals.search(text):
            status = "skipped"
        text = "\n".join(text.splitlines()[-2:]) if status == "passed" else text[-12000:]
        self.record(name, status, seconds=round(time.monotonic() - start), log=text)

    def run(self, *arguments, **options):
        with self.running(*arguments, **options):
            pass


def _sanitizers(check, stack):
    sanitizer = shutil.which("compute-sanitizer")
    for tool in ("memcheck", "racecheck"):
        name = f"compute-sanitizer {tool}"
        if not sanitizer:
            check.record(name, "skipped", log="compute-sanitizer is not on the path")
            continue
        # Without torch's pool, each tensor has bounds of its own.
        command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", sanitizer, "--tool", tool]
        command += ["--error-exitcode", "1", "--report-api-errors", "no"]
        command += [*PYTEST, "tests/ops", "--backends=cuda,triton", "-k", SMALL_CASES]
        stack.enter_context(check.running(name, command, 0.55, _REFUSALS))


def _on_gpu(check, caches, benchmarks):
    parallel = [*PYTEST, "-n", str(max(1, min(13, (os.cpu_count() or 2) - 2))), "--dist=worksteal"]
    models = "tests/models/test_networks.py", "tests/models/test_optimize.py"
    suite = ["tests/ops", *models, "--backends=cuda,triton", "-m", ""]
    with contextlib.ExitStack() as stack:
        _sanitizers(check, stack)
        check.run("tests", [*parallel, *suite], 0.5)
        # Compile side by side, then forget what was tuned while the GPU was shared.
        compiling = ["-k", f"{benchmarks} and (ours or compiled)", "--benchmark-disable"]
        compiling += ["--ignore=bench/test_networks.py", "--ignore=bench/test_command.py"]
        check.run("compilation", [*parallel, "bench", *compiling], 0.35)
    for pattern in ("*.autotune.json", "*.best_config"):
        for path in caches.rglob(pattern):
            path.unlink()
    timing = ["-k", benchmarks, f"--report={check.report}", "--benchmark-quiet"]
    suites = (
        f"bench/test_{name}.py"
        for name in ("deform", "remap", "upsample", "attention", "regions", "modules", "networks")
    )
    check.run("benchmarks", [*PYTEST, *suites, *timing])


def _rehearsal(check):
    check.run("tests", [*PYTEST, "tests/ops", "--backends=triton", "-k", SMALL_CASES])
    check.run("shim", [*PYTEST, "tests/native/test_shim.py", "-k", "small_cases"])
    small = "cpu and dmlp96 and ours and nchw"
    check.run("benchmarks", [*PYTEST, "bench", "-k", small, f"--report={check.report}"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "reports" / "gpu-check.json")
    parser.add_argument("--seconds", type=float, default=470, help="the limit for the whole check")
    parser.add_argument("--benchmarks", default="test_", help="a pytest -k filter")
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    options.report.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as caches:
        environment = {
            **os.environ,
            "TRITON_CACHE_DIR": f"{caches}/triton",
            "TORCHINDUCTOR_CACHE_DIR": f"{caches}/inductor",
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
            "OMP_NUM_THREADS": "1",
        }
        check = Check(options.report.resolve(), options.seconds, environment)
        if not options.rehearse:
            query = "--query-gpu=name,driver_version,compute_cap"
            check.run("gpu", ["sh", "-c", f"nvidia-smi {query} --format=csv,noheader"])
        check.run("nvcc", ["sh", "-c", "${CUDA_HOME:+$CUDA_HOME/bin/}nvcc --version"])
        check.run("build", [sys.executable, "setup.py", "-q", "build_ext", "--inplace"])
        if options.rehearse:
            _rehearsal(check)
        elif not check.failed:
            _on_gpu(check, Path(caches), f"cuda and ({options.benchmarks})")
    print(f"The report is {options.report}")
    return int(check.failed)


if __name__ == "__main__":
    sys.exit(main())
