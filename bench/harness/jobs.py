"""Processes that compile side by side, and still time their work on an idle machine.

Each job is a process group, listed in one folder. A job that times suspends the others.
"""

import contextlib
import fcntl
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

FOLDER_VARIABLE = "PANO_BENCH_JOBS"
_DRAIN_SECONDS = 0.03  # for the kernels that suspended jobs have queued
_GRACE_SECONDS = 5


@contextlib.contextmanager
def locked(folder):
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _signal(group, number):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, number)


def _signal_others(folder, number):
    for group in {*map(int, os.listdir(folder))} - {os.getpgrp()}:
        _signal(group, number)


@contextlib.contextmanager
def alone():
    """Suspends the other jobs for the block. Outside a job it does nothing."""
    if not (folder := os.environ.get(FOLDER_VARIABLE)):
        yield
        return
    with locked(folder):
        _signal_others(folder, signal.SIGSTOP)
        try:
            time.sleep(_DRAIN_SECONDS)
            yield
        finally:
            _signal_others(folder, signal.SIGCONT)


def run(command, folder, deadline, cancelled, environment, **options):
    """(exit status, output), with None for a job that reached the deadline or was cancelled."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with locked(folder):
            process = subprocess.Popen(
                command, stdout=log, stderr=log, start_new_session=True,
                env={**environment, FOLDER_VARIABLE: str(folder)}, **options,
            )  # fmt: skip
            (entry := Path(folder, str(process.pid))).touch()
        while (status := process.poll()) is None and time.monotonic() < deadline:
            if cancelled.wait(0.05):
                break
        if status is None:
            process.send_signal(signal.SIGINT)  # pytest then reports what it has.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
        entry.unlink()
        _signal(process.pid, signal.SIGKILL)
        process.wait()
        with locked(folder):  # It may have died while the others were suspended.
            _signal_others(folder, signal.SIGCONT)
        log.seek(0)
        return status, log.read().strip()
