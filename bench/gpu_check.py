"""Builds, times, tests and sanitizes the GPU kernels, offline, adding each result to a JSON report.

docs/gpu-check.md describes the steps.
"""

import argparse
import os
import re
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # The project need not be installed.
import report as tables  # noqa: E402
from harness import gpu_steps, jobs, results  # noqa: E402

# Steps of one stage run side by side. Each stage may take a share of the time that is left.
STAGES = (
    (("build", "smoke", "frames", "training", "ops"), 0.6),
    (("tests", "sanitizer"), 0.7),
    (("others",), 1.0),
)
STEPS = [step for steps, _ in STAGES for step in steps]
_CACHES = ROOT / "build" / "gpu-check"
_NO_TESTS = 5  # pytest's exit status
_ONLY_SKIPS = r"^\d+ skipped"  # Its summary names any passes first.


class Check:
    def __init__(self, report, workers, folder):
        self._report, self._workers, self._folder = report, workers, folder
        self._start, self._cancelled = time.monotonic(), threading.Event()
        self._environment = {
            "TRITON_CACHE_DIR": str(_CACHES / "triton"),
            "TORCHINDUCTOR_CACHE_DIR": str(_CACHES / "inductor"),
            "TORCHINDUCTOR_COMPILE_THREADS": str(max(1, workers // 4)),
            **os.environ,
            "OMP_NUM_THREADS": "1",
        }
        self.failed = False

    def _outcome(self, job, deadline):
        if job.missing:
            return "skipped", f"{job.missing} is not on the path"
        if time.monotonic() >= deadline or self._cancelled.is_set():
            return "timed out", "it did not start"
        status, log = jobs.run(
            job.command, self._folder, deadline, self._cancelled, self._environment, cwd=ROOT
        )
        if status is None:
            return "timed out", log
        is_filtered = status == _NO_TESTS and f"--report={self._report}" in job.command
        is_refused = status and job.refusals and re.search(job.refusals, log, re.I)
        if is_filtered or is_refused or (not status and re.search(_ONLY_SKIPS, log, re.M)):
            return "skipped", log
        return "failed" if status else "passed", log

    def _run_job(self, step, job, deadline):
        status, log = self._outcome(job, deadline)
        is_fine = status in ("passed", "skipped")
        if not is_fine:
            self.failed = True
        is_brief = is_fine and "warnings summary" not in log
        log = "\n".join(log.splitlines()[-2:]) if is_brief else log[-12000:]
        name, ended = f"{step} {job.name}", round(time.monotonic() - self._start)
        results.update(self._report, "steps", {name: {"status": status, "at": ended, "log": log}})
        shown = log.rpartition("\n")[2] if is_brief else f"\n{log[-2000:]}\n"
        print(f"[{ended:3} s] {name}: {status}. {shown}", flush=True)

    def run_stage(self, steps, seconds):
        deadline = time.monotonic() + seconds
        listed = [(step, job, deadline) for step, each in steps.items() for job in each]
        with ThreadPoolExecutor(self._workers) as pool:
            try:
                # The peers take longest to compile, and start while the kernels are being built.
                early = {
                    x[1]: pool.submit(self._run_job, *x) for x in listed if not x[1].needs_build
                }
                if gpu_steps.BUILD in early:
                    early[gpu_steps.BUILD].result()
                late = [pool.submit(self._run_job, *x) for x in listed if x[1].needs_build]
                for each in (*early.values(), *late):
                    each.result()
            except BaseException:
                self._cancelled.set()
                raise


def _options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"of {', '.join(STEPS)}; by default all")
    parser.add_argument("--report", type=Path, default=ROOT / "reports" / "gpu-check.json")
    parser.add_argument("--seconds", type=float, default=540, help="the limit for the whole check")
    parser.add_argument("--benchmarks", default="", help="a pytest -k filter")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes at a time")
    parser.add_argument("--rehearse", action="store_true", help="without a GPU")
    options = parser.parse_args()
    if unknown := set(options.steps) - set(STEPS):
        parser.error(f"there is no step {min(unknown)}; choose from {', '.join(STEPS)}")
    if options.jobs < 1:
        parser.error(f"--jobs must be at least 1, got {options.jobs}")
    return options


def main():
    options = _options()
    # Jobs are stopped by SIGINT, which they would inherit as ignored from a background shell.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    report, end = options.report.resolve(), time.monotonic() + options.seconds
    plan = gpu_steps.rehearsal if options.rehearse else gpu_steps.on_gpu
    offered = plan(report, options.benchmarks, options.jobs)
    chosen = offered.keys() & (options.steps or STEPS)
    stages = [({x: offered[x] for x in steps if x in chosen}, share) for steps, share in STAGES]
    stages = [each for each in stages if each[0]]
    report.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        check, shown = Check(report, options.jobs, folder), ""
        for steps, share in stages:
            share = 1 if steps is stages[-1][0] else share
            check.run_stage(steps, share * (end - time.monotonic()))
            if not shown and (shown := tables.markdown(results.read(report))):
                print(f"\n{shown}\n", flush=True)
    print(f"The report is {options.report}")
    return int(check.failed)


if __name__ == "__main__":
    sys.exit(main())
