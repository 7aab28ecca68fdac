"""The pool that every row-by-row job runs on: in the calling process, on Ray, or first one and then the other."""

from collections.abc import Callable, Sequence

from pipeline.data.results.store import Stored
from pipeline.inference.engine.batching import Reader
from pipeline.inference.engine.inline_pool import run_inline
from pipeline.inference.engine.pool_job import PoolJob, RunStats
from pipeline.inference.engine.worker import BatchTask, Record
from pipeline.networks.prior import Prior
from pipeline.runtime.cluster.connect import Cluster
from pipeline.runtime.cluster.resources import Plan
from pipeline.runtime.console import ProgressBar


def run_pool(
    readers: Sequence[Reader],
    work: BatchTask,
    keep: Callable[[Sequence[Record]], None],
    *,
    prior: Prior | None,
    cluster: Cluster,
    plan: Plan,
    progress_bar: ProgressBar,
    stored: Stored | None = None,
) -> RunStats:
    """Do the work on every batch. `keep` gets each row's result once, and an empty list several times a second."""
    job = PoolJob(readers, work, keep, prior.files() if prior else None, stored, progress_bar)
    inline = cluster.engine == "inline" or (cluster.engine == "auto" and not plan.gpu)
    with progress_bar:
        if not (inline and run_inline(job, plan, may_leave=cluster.engine == "auto")):
            # Only now, since Ray Data takes a second to import.
            from pipeline.inference.engine.ray_pool import run_on_ray

            run_on_ray(job, cluster, plan)
    return job.stats
