"""The description and the statistics of a batch job, which carry over when its pool of workers is replaced."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from pipeline.data.results.store import ID_BYTES, Stored
from pipeline.inference.engine.batching import Reader
from pipeline.inference.engine.worker import BatchTask, Finished, Record
from pipeline.runtime.cluster.resources import Plan
from pipeline.runtime.console import ProgressBar


@dataclass
class RunStats:
    """What one run of a job did."""

    skipped: int = 0
    seconds: float = 0.0
    """The time spent on rows, summed over the workers."""
    core_seconds: float = 0.0
    rows_by_worker: dict[str, int] = field(default_factory=dict)
    plan: Plan | None = None
    """The plan of the pool that did the last row."""

    @property
    def new(self) -> int:
        return sum(self.rows_by_worker.values())


@dataclass
class PoolJob:
    readers: Sequence[Reader]
    work: BatchTask
    keep: Callable[[Sequence[Record]], None]
    prior_files: Mapping[str, bytes] | None
    stored: Stored | None
    progress_bar: ProgressBar
    stats: RunStats = field(default_factory=RunStats)
    _done: bytearray = field(default_factory=bytearray)

    def add(self, finished: Finished, plan: Plan) -> None:
        stats, (worker, seconds, results, keys) = self.stats, finished
        stats.seconds += seconds
        stats.core_seconds += seconds * plan.threads
        stats.rows_by_worker[worker], stats.plan = stats.rows_by_worker.get(worker, 0) + len(results), plan
        self._done += keys
        self.keep(results)

    def idle(self) -> None:
        """Call this several times a second, so that finished rows reach storage while slow ones are at work."""
        self.keep([])

    def done_keys(self) -> np.ndarray:
        """The sorted keys of the rows that this run has finished."""
        return np.sort(np.frombuffer(bytes(self._done), f"S{ID_BYTES}"))
