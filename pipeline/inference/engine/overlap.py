"""What lets a worker have several batches in hand, each in a thread of its own, while one at a time uses the device."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Protocol, TypeVar

T = TypeVar("T")


class Compute(Protocol):
    def __call__(self, function: Callable[[], T], /) -> T: ...


def in_one_thread() -> Compute:
    """Runs functions one after another in the same thread, since CUDA graphs and torch's settings belong to one."""
    thread = ThreadPoolExecutor(1, "device")
    return lambda function: thread.submit(function).result()


class Turns:
    """Lets batches run side by side or alone, and counts the time in which any of them runs."""

    def __init__(self) -> None:
        self._entrance, self._changed = threading.Lock(), threading.Condition()
        self._running, self._seconds, self._since = 0, 0.0, 0.0

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._entrance:
            self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._entrance:
            with self._changed:
                self._changed.wait_for(lambda: not self._running)
            self._count(1)
            try:
                yield
            finally:
                self._count(-1)

    def take_seconds(self) -> float:
        """The time at work since the last call."""
        with self._changed:
            self._count(0)
            seconds, self._seconds = self._seconds, 0.0
        return seconds

    def _count(self, change: int) -> None:
        with self._changed:
            now = time.perf_counter()
            self._seconds += now - self._since if self._running else 0
            self._running, self._since = self._running + change, now
            self._changed.notify_all()
