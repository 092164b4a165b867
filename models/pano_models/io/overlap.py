"""Reading and writing in threads of their own, one step ahead of the network or behind it."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self


def ahead[T](items: Iterable[T]) -> Iterator[T]:
    """Finds each item, which is never None, while the caller works on the one before."""
    source = iter(items)
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, source, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, source, None)
            yield item


class Behind:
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
