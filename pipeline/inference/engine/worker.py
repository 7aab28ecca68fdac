"""One worker of the pool. A bad row fails alone, even if it ends its process."""

import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol

import torch

from pipeline.diffusion.samplers.base import OnProgress
from pipeline.errors import BadRow, Refused
from pipeline.inference.engine.batching import row_key
from pipeline.inference.engine.memory_budget import MemoryBudget, is_out_of_memory
from pipeline.networks.acceleration.optimise import optimise_for_inference
from pipeline.networks.prior import Prior
from pipeline.runtime.cluster.events import POLL_SECONDS
from pipeline.runtime.cluster.resources import Plan
from pipeline.runtime.devices import TYPES, free_bytes, set_up_torch

MAX_DEATHS = 2
"""A row fails once this many workers have died with that row alone."""
PROCESS_ENDED = "its worker's process ended"

Record = dict[str, Any]


class Finished(NamedTuple):
    """A batch's results, and the seconds that a worker spent on them."""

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
        self, name: str, work: BatchTask, prior: Mapping[str, bytes] | None, plan: Plan, link: Supervision
    ) -> None:
        """Load the prior from its files, which `prior` holds by name, onto the plan's device."""
        self._work, self._link, self._name = work, link, name
        self._device, precision = set_up_torch(plan), TYPES.get(plan.precision)
        free = free_bytes(self._device, plan)
        loaded = Prior.from_files(prior, "model") if prior else None
        self._prior: Any = loaded and optimise_for_inference(loaded, self._device, precision, free, link.notify)
        self._budget = MemoryBudget(self._prior, self._device, free_bytes(self._device, plan))
        self.done, self._posted = 0, 0.0

    def __call__(self, rows: Sequence[Any]) -> Finished:
        started = time.perf_counter()
        results = self._in_parts(rows)
        return Finished(self._name, time.perf_counter() - started, results, b"".join(map(row_key, rows)))

    def _in_parts(self, rows: Sequence[Any]) -> list[Record]:
        results: list[Record] = []
        before = self.done
        while left := rows[len(results) :]:
            results += self._guarded(left[: self._budget.rows(left)])
            self.done = before + len(results)
        return results

    def _guarded(self, rows: Sequence[Any]) -> list[Record]:
        """A result for each row, or for none if they have to be taken fewer at a time."""
        # Ray Data hands a dead worker's batch to the next one, without limit.
        with self._link.attempt(repr([row.id for row in rows])) as deaths:
            if len(rows) == 1 and deaths >= MAX_DEATHS:
                cause = f"{PROCESS_ENDED} {deaths} times on this row alone. It may need more memory."
                return [self._work.failed(rows[0], cause)]
            if len(rows) > 1 and deaths:
                # On a CPU, the system ends a process that takes too much memory.
                self._budget.ran_out(rows)
            else:
                try:
                    return self._work(
                        rows, WorkerContext(self._prior, self._device, lambda fraction: self._report(fraction, rows))
                    )
                except (OSError, Refused):
                    # Storage and settings are no row's fault.
                    raise
                except Exception as error:
                    self._end_if_broken()
                    if len(rows) == 1:
                        kind = "" if isinstance(error, BadRow) else f"{type(error).__name__}: "
                        return [self._work.failed(rows[0], f"{kind}{error!s:.4000}")]
                    if is_out_of_memory(error):
                        self._budget.ran_out(rows)
                        return []
            return [cells for row in rows for cells in self._guarded([row])]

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
