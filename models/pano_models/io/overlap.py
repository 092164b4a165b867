"""Reading and writing in threads of their own, one step ahead of the network or behind it."""

import contextvars
import queue
import sys
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

_STOP_SECONDS = 2


def prefetch[T](items: Iterable[T]) -> Generator[T]:
    """Fetches each item while the caller works on the one before, and never further ahead.

    The source's error is raised in the place of the item that it kept from coming.
    """
    source, wanted, stopped = iter(items), threading.Semaphore(), threading.Event()
    fetched: queue.SimpleQueue[tuple[T] | BaseException] = queue.SimpleQueue()

    def fetch() -> None:
        try:
            while wanted.acquire() and not stopped.is_set():
                fetched.put((next(source),))
        except BaseException as error:
            fetched.put(error)

    # No executor: it would wait, here and at exit, for a camera that never sends another frame.
    context = contextvars.copy_context()
    thread = threading.Thread(target=context.run, args=(fetch,), name="pano-prefetch", daemon=True)
    thread.start()
    try:
        while isinstance(found := fetched.get(), tuple):
            wanted.release()
            yield found[0]
        if not isinstance(found, StopIteration):
            raise found
    finally:
        stopped.set()
        wanted.release()
        # The garbage collector may close this generator in any thread, or at exit.
        if thread is not threading.current_thread() and not sys.is_finalizing():
            thread.join(_STOP_SECONDS)


class BackgroundWriter:
    """Runs tasks in order. A task's error is raised by the next `run`, or on leaving the block."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._last: Future[None] | None = None

    def run(self, task: Callable[..., None], *arguments: Any) -> None:
        self._wait()
        self._last = self._thread.submit(task, *arguments)

    def _wait(self) -> None:
        last, self._last = self._last, None
        if last is not None:
            last.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._thread.shutdown()
        if kind is None:
            self._wait()
