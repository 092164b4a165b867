"""The machinery of `make gpu-check`, on jobs that need no GPU."""

import sys
from pathlib import Path

import pytest

import gpu_check
from harness import gpu_steps, results
from harness.gpu_steps import Job


def python(name, code, **options):
    start = f"import os, sys, time; sys.path.insert(0, {str(gpu_check.ROOT / 'bench')!r})\n"
    return Job(name, (sys.executable, "-c", start + code), **options)


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Gives the exit status, and each job's entry in the report."""

    def run(steps, *arguments):
        report = tmp_path / "report.json"
        monkeypatch.setattr(gpu_steps, "on_gpu", lambda *_: steps)
        monkeypatch.setattr(
            sys, "argv", ["gpu_check", f"--report={report}", "--jobs=2", *arguments]
        )
        return gpu_check.main(), results.read(report)["steps"]

    return run


def statuses(entries):
    return {name: each["status"] for name, each in entries.items()}


def test_it_goes_on_past_a_failure_and_a_time_out(check):
    steps = {
        "smoke": [python("bad", "sys.exit('no kernel')"), python("slow", "time.sleep(99)")],
        "sanitizer": [python("refused", "sys.exit('Device not supported')", refusals="supported")],
        "others": [python("good", ""), python("no GPU", "print('2 skipped in 0.1s')")],
    }
    status, entries = check(steps, "--seconds=12")
    assert (status, entries["smoke bad"]["log"]) == (1, "no kernel")
    assert statuses(entries) == {
        "smoke bad": "failed",
        "smoke slow": "timed out",
        "sanitizer refused": "skipped",
        "others good": "passed",
        "others no GPU": "skipped",
    }


def test_steps_are_chosen_and_wait_for_the_build(check, tmp_path, monkeypatch):
    built = repr(str(tmp_path / "built"))
    build = python("native", f"time.sleep(0.3); open({built}, 'w')", needs_build=False)
    monkeypatch.setattr(gpu_steps, "BUILD", build)
    steps = {"build": [build], "ops": [python("timing", f"open({built})")]}
    assert statuses(check(steps, "ops")[1]) == {"ops timing": "failed"}
    assert check(steps)[0] == 0
    with pytest.raises(SystemExit):
        check(steps, "frame")


@pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="reads Linux's process states")
@pytest.mark.parametrize("end", ["pass", "os._exit(0)"], ids=["returns", "dies"])
def test_a_job_that_times_suspends_the_others_until_it_ends(end, check, tmp_path):
    done = repr(str(tmp_path / "done"))
    timing = f"""
from harness import jobs
while len(groups := os.listdir(os.environ[jobs.FOLDER_VARIABLE])) < 2: time.sleep(0.01)
(other,) = set(groups) - {{str(os.getpid())}}
with jobs.alone():
    while open(f"/proc/{{other}}/stat").read().split()[2] != "T": time.sleep(0.01)
    open({done}, "w").close()
    {end}
"""
    waiting = f"while not os.path.exists({done}): time.sleep(0.01)"
    assert check({"ops": [python("a", timing), python("b", waiting)]}, "--seconds=30")[0] == 0
