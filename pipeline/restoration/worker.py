"""One actor of the pool. A bad row fails alone, even if it ends its process."""

import os
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import ray
import torch

from pipeline.diffusion.samplers.base import OnProgress
from pipeline.errors import BadRow, Refused
from pipeline.networks.engine import tune
from pipeline.networks.prior import Prior
from pipeline.restoration.room import Room, is_out_of_memory
from pipeline.runtime.board import POLL_SECONDS, Board
from pipeline.runtime.devices import TYPES, free_bytes, reuse_freed_memory, set_up_torch
from pipeline.runtime.plugins import import_plugins
from pipeline.runtime.requirements import NodeRequirements
from pipeline.runtime.resources import Plan

MAX_DEATHS = 2
"""A row fails once this many workers have died with that row alone."""

Cells = dict[str, Any]


class Starting(NamedTuple):
    worker: str


class Progress(NamedTuple):
    worker: str
    rows: float


@dataclass(frozen=True)
class Bench:
    """What a worker has to work with."""

    prior: Prior
    device: torch.device
    on_progress: OnProgress


class Work(Protocol):
    def __call__(self, rows: Sequence[Any], bench: Bench) -> list[Cells]:
        """A result for each row. If this raises, each row is tried alone."""

    def failed(self, row: Any, cause: str) -> Cells: ...


class Worker:
    def __init__(
        self, work: Work, files: ray.ObjectRef, plan: Plan, requirements: NodeRequirements, board: Board
    ) -> None:
        self._work, self._board, self._name = work, board, uuid.uuid4().hex
        board.post(Starting(self._name), wait=True)
        requirements.check()
        import_plugins(requirements.plugins)
        reuse_freed_memory()
        self._device, precision, content = set_up_torch(plan), TYPES.get(plan.precision), ray.get(files)
        free = free_bytes(self._device, plan)
        self._prior: Any = content and tune(
            Prior.from_files(content, "model"), self._device, precision, free, notify=board.notify
        )
        self._room = Room(self._prior, self._device, free_bytes(self._device, plan))
        self._done, self._posted = 0, 0.0
        board.post(Progress(self._name, 0), wait=True)

    def __call__(self, rows: Sequence[Any]) -> tuple[str, float, list[Cells]]:
        """This worker's name, the seconds that it took, and the results. A halted pool leaves its rows to the next."""
        started = time.perf_counter()
        results = [] if self._board.halted() else self._in_parts(rows)
        self._board.post(Progress(self._name, self._done))
        return self._name, time.perf_counter() - started, results

    def _in_parts(self, rows: Sequence[Any]) -> list[Cells]:
        results: list[Cells] = []
        before = self._done
        while left := rows[len(results) :]:
            results += self._guarded(left[: self._room.rows(left)])
            self._done = before + len(results)
        return results

    def _guarded(self, rows: Sequence[Any]) -> list[Cells]:
        """A result for each row, or for none if they have to be taken fewer at a time."""
        # Ray Data hands a dead worker's batch to the next one, without limit.
        with self._board.attempt(repr([row.id for row in rows])) as deaths:
            if len(rows) == 1 and deaths >= MAX_DEATHS:
                cause = f"its worker's process ended {deaths} times on this row alone. It may need more memory."
                return [self._work.failed(rows[0], cause)]
            if len(rows) > 1 and deaths:
                # On a CPU, the system ends a process that takes too much memory.
                self._room.ran_out(rows)
            else:
                try:
                    return self._work(rows, Bench(self._prior, self._device, lambda share: self._report(share, rows)))
                except (OSError, Refused):
                    # Storage and settings are no row's fault.
                    raise
                except Exception as error:
                    self._end_if_broken()
                    if len(rows) == 1:
                        kind = "" if isinstance(error, BadRow) else f"{type(error).__name__}: "
                        return [self._work.failed(rows[0], f"{kind}{error!s:.4000}")]
                    if is_out_of_memory(error):
                        self._room.ran_out(rows)
                        return []
            return [cells for row in rows for cells in self._guarded([row])]

    def _end_if_broken(self) -> None:
        """After some faults, CUDA refuses all further work in a process, which would fail every row that came."""
        try:
            if self._device.type == "cuda":
                torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)

    def _report(self, share: float, rows: Sequence[Any]) -> None:
        if time.monotonic() - self._posted > POLL_SECONDS:
            self._posted = time.monotonic()
            self._board.post(Progress(self._name, self._done + share * len(rows)))
