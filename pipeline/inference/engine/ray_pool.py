"""The pool as Ray actors, from the driver's side. It outlasts lost workers and nodes.

When a lost node returns, the workers finish the batches that they have begun, and a larger pool takes the rest.
"""

import time
from contextlib import closing
from functools import partial

import ray

from pipeline.errors import Stopped
from pipeline.inference.engine.actors import Progress, Starting, start_actor
from pipeline.inference.engine.batching import Skipped
from pipeline.inference.engine.pool_job import PoolJob
from pipeline.inference.engine.remote_readers import read_remaining
from pipeline.runtime.cluster.connect import Cluster, ClusterShrank
from pipeline.runtime.cluster.datasets import Pool, stream_values
from pipeline.runtime.cluster.events import POLL_SECONDS, EventQueue
from pipeline.runtime.cluster.resources import Plan

MAX_FAILED_STARTS = 3
"""The job stops once this many starts have failed for each worker of the plan."""


class _Watch:
    """What the driver does while it waits for one pool's results."""

    def __init__(self, job: PoolJob, cluster: Cluster, plan: Plan, wanted: Plan) -> None:
        self._job, self._cluster, self._plan, self._wanted = job, cluster, plan, wanted
        self._before = job.stats.new
        self.events = EventQueue()
        self.halted = False
        self.skipped: dict[object, int] = {}
        self._progress: dict[str, float] = {}
        self._starting: set[str] = set()
        self._looked = 0.0

    def read_events(self) -> None:
        for event in self.events.drain():
            if isinstance(event, Skipped):
                self.skipped[event.reader] = event.rows
            elif isinstance(event, Starting):
                self._starting.add(event.worker)
            elif isinstance(event, Progress):
                self._starting.discard(event.worker)
                self._progress[event.worker] = event.rows
        self._job.progress_bar.update(self._before + sum(self._progress.values()), sum(self.skipped.values()))

    def __call__(self) -> None:
        if time.monotonic() - self._looked < POLL_SECONDS:
            return
        self._looked = time.monotonic()
        self._job.idle()
        self.read_events()
        # Ray starts a worker again without limit.
        if len(self._starting) > MAX_FAILED_STARTS * self._plan.workers:
            raise Stopped("Workers keep ending while they load the model. They may need more memory: use fewer.")
        self._cluster.check_room(self._plan)
        if not self.halted and self._cluster.has_grown(self._plan, self._wanted):
            self.halted = True
            self.events.halt()


def run_on_ray(job: PoolJob, cluster: Cluster, wanted: Plan) -> None:
    """Do what is left of the job."""
    job.progress_bar.starting_workers()
    cluster.start_ray()
    files, stored, plan = ray.put(job.prior_files), ray.put(job.stored), cluster.replan(wanted, job.idle)
    while True:
        watch, done = _Watch(job, cluster, plan, wanted), ray.put(job.done_keys())
        pool = Pool(plan, ray.put(partial(start_actor, job.work, files, plan, cluster.requirements, watch.events)))
        readers = [partial(read_remaining, reader, stored, done, watch.events) for reader in job.readers]
        try:
            with closing(stream_values(readers, plan.workers, watch.events, pool, watch)) as batches:
                for finished in filter(None, batches):
                    job.add(finished, plan)
        except ClusterShrank:
            pass
        else:
            if not watch.halted:
                watch.read_events()
                job.stats.skipped = sum(watch.skipped.values())
                return
        plan = cluster.replan(wanted, job.idle, plan)
