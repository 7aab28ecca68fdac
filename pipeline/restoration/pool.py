"""The actor pool that every row-by-row job runs on, from the driver's side. It outlasts lost workers and nodes.

When a lost node returns, the workers finish the batches that they have begun, and a larger pool takes the rest.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import ray

from pipeline.data.rows import ID_BYTES, id_key
from pipeline.errors import Stopped
from pipeline.networks.prior import Prior
from pipeline.restoration.batches import Skipped, without
from pipeline.restoration.worker import Cells, Progress, Starting, Work, Worker
from pipeline.runtime.board import POLL_SECONDS, Board
from pipeline.runtime.cluster import Cluster, Shrunk
from pipeline.runtime.console import Meter
from pipeline.runtime.resources import Plan
from pipeline.runtime.streams import Pool, stream_values

MAX_FAILED_STARTS = 3
"""For each worker."""

Reader = Callable[[Board], Iterable[Sequence[Any]]]
"""Yields batches of rows. A row is anything with an `id`."""


@dataclass
class Tally:
    """What one run of a job did."""

    skipped: int = 0
    seconds: float = 0.0
    """Spent on rows, summed over the workers."""
    rows_by_worker: dict[str, int] = field(default_factory=dict)

    @property
    def new(self) -> int:
        return sum(self.rows_by_worker.values())


class _Watch:
    """What the driver does while it waits for one pool's results."""

    def __init__(
        self, cluster: Cluster, plan: Plan, wanted: Plan, meter: Meter, before: int, idle: Callable[[], None]
    ) -> None:
        self._cluster, self._plan, self._wanted = cluster, plan, wanted
        self._meter, self._before, self._idle = meter, before, idle
        self.board = Board()
        self.halted = False
        self.skipped: dict[object, int] = {}
        self._progress: dict[str, float] = {}
        self._starting: set[str] = set()
        self._looked = 0.0

    def read_board(self) -> None:
        for event in self.board.take():
            if isinstance(event, Skipped):
                self.skipped[event.reader] = event.rows
            elif isinstance(event, Starting):
                self._starting.add(event.worker)
            elif isinstance(event, Progress):
                self._starting.discard(event.worker)
                self._progress[event.worker] = event.rows
        self._meter.update(self._before + sum(self._progress.values()), sum(self.skipped.values()))

    def __call__(self) -> None:
        if time.monotonic() - self._looked < POLL_SECONDS:
            return
        self._looked = time.monotonic()
        self._idle()
        self.read_board()
        # Ray starts a worker again without limit.
        if len(self._starting) > MAX_FAILED_STARTS * self._plan.workers:
            raise Stopped("Workers keep ending while they load the model. They may need more memory: use fewer.")
        self._cluster.check_room(self._plan)
        if not self.halted and self._cluster.has_grown(self._plan, self._wanted):
            self.halted = True
            self.board.halt()


def run_pool(
    readers: Sequence[Reader],
    work: Work,
    keep: Callable[[Sequence[Cells]], None],
    *,
    prior: Prior | None,
    cluster: Cluster,
    plan: Plan,
    meter: Meter,
) -> Tally:
    """Do the work on every batch. `keep` gets each row's result once, and an empty list several times a second."""
    tally, kept, files = Tally(), bytearray(), ray.put(prior and prior.files())
    wanted, plan = plan, cluster.replan(plan, lambda: keep([]))
    with meter:
        while True:
            watch = _Watch(cluster, plan, wanted, meter, tally.new, lambda: keep([]))
            done = ray.put(np.sort(np.frombuffer(bytes(kept), f"S{ID_BYTES}")))
            pool = Pool(plan, ray.put(partial(Worker, work, files, plan, cluster.requirements, watch.board)))
            left = [partial(without, done, reader, watch.board) for reader in readers]
            try:
                with closing(stream_values(left, plan.workers, watch.board, pool, watch)) as batches:
                    for worker, seconds, results in (batch for batch in batches if batch[2]):
                        tally.seconds += seconds
                        tally.rows_by_worker[worker] = tally.rows_by_worker.get(worker, 0) + len(results)
                        kept += b"".join(id_key(cells["id"]) for cells in results)
                        keep(results)
            except Shrunk:
                pass
            else:
                if not watch.halted:
                    watch.read_board()
                    tally.skipped = sum(watch.skipped.values())
                    return tally
            plan = cluster.replan(wanted, lambda: keep([]), plan)
