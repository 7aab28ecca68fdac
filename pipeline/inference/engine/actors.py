"""A worker inside a Ray actor."""

import os
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from operator import call
from typing import Any, NamedTuple, NoReturn

import ray

from pipeline.inference.engine.overlap import in_one_thread
from pipeline.inference.engine.worker import BatchTask, Finished, Worker
from pipeline.runtime.cluster.events import EventQueue
from pipeline.runtime.cluster.requirements import NodeRequirements
from pipeline.runtime.cluster.resources import Plan
from pipeline.runtime.devices import reuse_freed_memory
from pipeline.runtime.plugins import import_plugins


class Starting(NamedTuple):
    worker: str


class Progress(NamedTuple):
    worker: str
    rows: float


class _RemoteSupervision:
    def __init__(self, events: EventQueue) -> None:
        self._events, self.notify, self.attempt = events, events.notify, events.attempt

    def progress(self, worker: str, rows: float) -> None:
        self._events.put(Progress(worker, rows))

    def abandon(self, error: RuntimeError) -> NoReturn:
        """Ray starts another actor, which takes the batch."""
        os._exit(1)


def start_actor(
    work: BatchTask, prior: ray.ObjectRef, plan: Plan, requirements: NodeRequirements, events: EventQueue
) -> Callable[[Sequence[Any]], Finished | None]:
    """Gives what processes each batch. Once the pool is halted, that leaves a batch to the next pool."""
    name = uuid.uuid4().hex
    events.put(Starting(name), wait=True)
    requirements.check()
    import_plugins(requirements.plugins)
    reuse_freed_memory()
    compute = in_one_thread() if plan.batches_at_once > 1 else call
    worker = compute(partial(Worker, name, work, ray.get(prior), plan, _RemoteSupervision(events), compute))
    events.put(Progress(name, 0), wait=True)

    def process(rows: Sequence[Any]) -> Finished | None:
        if events.halted():
            return None
        finished = worker(rows)
        events.put(Progress(name, worker.done))
        return finished

    return process
