"""A worker inside a Ray actor."""

import os
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import ray

from pipeline.inference.engine.worker import Finished, Work, Worker
from pipeline.runtime.cluster.events import Board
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
    def __init__(self, board: Board) -> None:
        self._board, self.notify, self.attempt = board, board.notify, board.attempt

    def progress(self, worker: str, rows: float) -> None:
        self._board.post(Progress(worker, rows))

    def abandon(self, error: RuntimeError) -> NoReturn:
        """Ray starts another actor, which takes the batch."""
        os._exit(1)


def start_actor(
    work: Work, prior: ray.ObjectRef, plan: Plan, requirements: NodeRequirements, board: Board
) -> Callable[[Sequence[Any]], Finished | None]:
    """Gives what processes each batch. Once the pool is halted, that leaves a batch to the next pool."""
    name = uuid.uuid4().hex
    board.post(Starting(name), wait=True)
    requirements.check()
    import_plugins(requirements.plugins)
    reuse_freed_memory()
    worker = Worker(name, work, ray.get(prior), plan, _RemoteSupervision(board))
    board.post(Progress(name, 0), wait=True)

    def process(rows: Sequence[Any]) -> Finished | None:
        if board.halted():
            return None
        finished = worker(rows)
        board.post(Progress(name, worker.done))
        return finished

    return process
