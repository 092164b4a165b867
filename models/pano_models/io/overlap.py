"""Reading and writing in threads of their own, one step ahead of the network or behind it."""

import contextvars
import functools
import queue
import sys
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

_STOP_SECONDS = 2
_MOST_HELD_PIXELS = 2**24  # Each takes about 20 bytes while it is drawn and encoded.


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
    """Runs tasks in threads. A task's error is raised by a later call, or on leaving the block.

    With one thread they run in order, beside the caller. With more, they are held until there is
    one for each thread, and run together while the caller waits. That suits a network on those
    cores: a task beside it holds up one of its threads, and the rest spin at the next barrier.
    """

    def __init__(self, threads: int = 1) -> None:
        self._threads, self._pool = threads, ThreadPoolExecutor(threads)
        self._held: list[Callable[[], None]] = []
        self._held_pixels = 0
        self._running: list[Future[None]] = []

    def run(self, task: Callable[..., None], *arguments: Any, pixels: int = 0) -> None:
        """`pixels` is the size of the task's image. Fewer large ones are held."""
        self._wait()
        self._held.append(functools.partial(task, *arguments))
        self._held_pixels += pixels
        if len(self._held) == self._threads or self._held_pixels >= _MOST_HELD_PIXELS:
            self._start()
            if len(self._running) > 1:
                self._wait()

    def finish(self) -> None:
        """Returns once every task so far is done."""
        self._start()
        self._wait()

    def _start(self) -> None:
        held, self._held, self._held_pixels = self._held, [], 0
        self._running += map(self._pool.submit, held)

    def _wait(self) -> None:
        running, self._running = self._running, []
        for each in running:
            each.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._start()  # A run that breaks off keeps what it has computed.
        self._pool.shutdown()
        if kind is None:
            self._wait()
