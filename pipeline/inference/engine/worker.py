"""One worker of the pool. A bad row fails alone, even if it ends its process."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from operator import call
from typing import Any, NamedTuple, NoReturn, Protocol

import torch

from pipeline.diffusion.samplers.base import OnProgress
from pipeline.errors import BadRow, Refused
from pipeline.inference.engine.batching import row_key
from pipeline.inference.engine.memory_budget import MemoryBudget, is_out_of_memory
from pipeline.inference.engine.overlap import Compute, Turns
from pipeline.networks.acceleration.optimise import optimise_for_inference
from pipeline.networks.prior import Prior
from pipeline.runtime.cluster.events import POLL_SECONDS
from pipeline.runtime.cluster.resources import Plan
from pipeline.runtime.devices import TYPES, free_bytes, set_up_torch

MAX_DEATHS = 2
"""A row fails once this many workers have died with that row alone."""
MOST_SHARED_PIXELS = 2**27
"""A larger row has its worker to itself, so that the worker's memory is that of one picture."""
PROCESS_ENDED = "its worker's process ended"

Record = dict[str, Any]


class Finished(NamedTuple):
    """A batch's results, and the seconds for which its worker has been at work since the batch before it ended."""

    worker: str
    seconds: float
    results: list[Record]
    keys: bytes
    """The `row_key` of each row, joined."""


@dataclass(frozen=True)
class WorkerContext:
    """What a task gets from its worker: the prior, the device, and a callback for progress."""

    prior: Prior
    device: torch.device
    on_progress: OnProgress
    compute: Compute = call
    """Runs the part of a task that uses the device, when it is free, and gives its result."""


class OverlappingTask:
    """A task that uses the device only inside `context.compute`, so other batches can be loaded and stored meanwhile.

    Any other task is computed as a whole.
    """


class BatchTask(Protocol):
    def __call__(self, rows: Sequence[Any], context: WorkerContext) -> list[Record]:
        """A result for each row. If this raises, each row is tried alone."""

    def failed(self, row: Any, cause: str) -> Record: ...


class Supervision(Protocol):
    """A worker's link to the driver, in another process or in this one."""

    def progress(self, worker: str, rows: float) -> None: ...

    def notify(self, text: str) -> None: ...

    def attempt(self, key: str) -> AbstractContextManager[int]:
        """Gives the number of workers that have died inside an attempt with this key."""

    def abandon(self, error: RuntimeError) -> NoReturn:
        """Give up this process, whose GPU takes no more work."""


class Worker:
    def __init__(
        self,
        name: str,
        work: BatchTask,
        prior: Mapping[str, bytes] | None,
        plan: Plan,
        link: Supervision,
        compute: Compute = call,
    ) -> None:
        """Load the prior from its files, which `prior` holds by name, onto the plan's device.

        Several threads may call the worker at once, if `compute` runs all that it gets in the thread that made it.
        """
        self._work, self._link, self._name, self._compute = work, link, name, compute
        self._device, precision = set_up_torch(plan), TYPES.get(plan.precision)
        free = free_bytes(self._device, plan)
        loaded = Prior.from_files(prior, "model") if prior else None
        self._prior: Any = loaded and optimise_for_inference(loaded, self._device, precision, free, link.notify)
        self._budget = MemoryBudget(self._prior, self._device, free_bytes(self._device, plan))
        self._turns, self._counting = Turns(), threading.Lock()
        self._shares = plan.batches_at_once > 1
        """If so, the first death on a row may have been another batch's fault."""
        self.done, self._posted = 0, 0.0

    def __call__(self, rows: Sequence[Any]) -> Finished:
        results: list[Record] = []
        while left := rows[len(results) :]:
            results += self._guarded(left[: self._budget.rows(left)])
        return Finished(self._name, self._turns.take_seconds(), results, b"".join(map(row_key, rows)))

    @contextmanager
    def _attempt(self, rows: Sequence[Any]) -> Iterator[int]:
        """Gives how often a worker has died on these rows. After a death they are tried with no others beside them."""
        # Ray Data hands a dead worker's batch to the next one, without limit.
        key = repr([row.id for row in rows])
        if max(row.pixels for row in rows) <= MOST_SHARED_PIXELS:
            with self._turns.shared(), self._link.attempt(key) as deaths:
                if not deaths:
                    yield deaths
                    return
        with self._turns.alone(), self._link.attempt(key) as deaths:
            yield deaths

    def _guarded(self, rows: Sequence[Any]) -> list[Record]:
        """A result for each row, or for none if they have to be taken fewer at a time."""
        with self._attempt(rows) as deaths:
            results = self._tried(rows, deaths)
        if results is None:
            return [cells for row in rows for cells in self._guarded([row])]
        with self._counting:
            self.done += len(results)
        return results

    def _tried(self, rows: Sequence[Any], deaths: int) -> list[Record] | None:
        """As `_guarded`, or None if each row has to be tried alone."""
        if len(rows) == 1 and deaths - self._shares >= MAX_DEATHS:
            cause = f"{PROCESS_ENDED} {deaths - self._shares} times on this row alone. It may need more memory."
            return [self._work.failed(rows[0], cause)]
        if len(rows) > 1 and deaths:
            # On a CPU, the system ends a process that takes too much memory.
            self._budget.ran_out(rows)
            return None
        context = WorkerContext(self._prior, self._device, lambda fraction: self._report(fraction, rows))
        try:
            if isinstance(self._work, OverlappingTask):
                return self._work(rows, replace(context, compute=self._compute))
            return self._compute(lambda: self._work(rows, context))
        except (OSError, Refused):
            # Storage and settings are no row's fault.
            raise
        except Exception as error:
            self._compute(self._end_if_broken)
            if len(rows) == 1:
                kind = "" if isinstance(error, BadRow) else f"{type(error).__name__}: "
                return [self._work.failed(rows[0], f"{kind}{error!s:.4000}")]
            if is_out_of_memory(error):
                self._budget.ran_out(rows)
                return []
            return None

    def _end_if_broken(self) -> None:
        """After some faults, CUDA refuses all further work in a process, which would fail every row that came."""
        try:
            if self._device.type == "cuda":
                torch.cuda.synchronize()
        except RuntimeError as error:
            self._link.abandon(error)

    def _report(self, fraction: float, rows: Sequence[Any]) -> None:
        if time.monotonic() - self._posted > POLL_SECONDS:
            self._posted = time.monotonic()
            self._link.progress(self._name, self.done + fraction * len(rows))
