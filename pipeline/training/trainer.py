"""The driver's side of training: it starts the workers, and starts them again when one is lost."""

import json
import threading
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray.data import ExecutionOptions, ExecutionResources
from ray.train import DataConfig, FailureConfig, RunConfig, ScalingConfig, WorkerGroupError
from ray.train.torch import TorchTrainer

from pipeline.errors import Stopped
from pipeline.runtime.cluster.connect import Cluster, Shrunk
from pipeline.runtime.cluster.events import Board
from pipeline.runtime.cluster.resources import Plan
from pipeline.runtime.cluster.supervisor import conducted, own_error, whole_message
from pipeline.runtime.console import Meter, say
from pipeline.runtime.signals import postponed_interrupt
from pipeline.training.backend import CheckedGpuConfig
from pipeline.training.feed import BLOCK_BYTES, Feed
from pipeline.training.loop import Course, Measured, Previewed, Saved, Witness, Working, train_worker
from pipeline.training.recorder import Recorder

_RAY_FOLDER = "ray"
BLOCKS_AHEAD = 4
MAX_TRIES = 4
"""From one and the same checkpoint."""


def _run_workers(course: Course, feed: "ray.ObjectRef[Feed]", board: Board) -> Iterator[str]:
    """Yields why a worker was lost, if one was."""
    recipe, plan, folder = course.recipe, course.plan, course.checkpoints.folder
    ahead = ExecutionResources.for_limits(object_store_memory=(BLOCKS_AHEAD * plan.workers + plan.cores) * BLOCK_BYTES)
    steps = range(course.start + 1, recipe.steps + 1)
    trainer = TorchTrainer(
        partial(train_worker, course, board),
        scaling_config=ScalingConfig(
            num_workers=plan.workers, use_gpu=plan.gpu, resources_per_worker={"CPU": plan.cpus}
        ),
        torch_config=CheckedGpuConfig(plan=plan, requirements=course.requirements) if plan.gpu else None,
        datasets={"train": ray.get(feed).dataset(steps, recipe.batch_size, plan.workers, plan.cores)},
        dataset_config=DataConfig(
            execution_options=ExecutionOptions(resource_limits=ahead, preserve_order=True), enable_shard_locality=False
        ),
        run_config=RunConfig(
            name=_RAY_FOLDER,
            storage_path=folder.path,
            storage_filesystem=folder.filesystem,
            # Ray Train would start the dataset over, and wait for as many workers as before.
            failure_config=FailureConfig(max_failures=0, max_preemption_failures=0, controller_failure_limit=0),
        ),
    )
    try:
        trainer.fit()
    except ray.train.TrainingFailedError as error:
        failures = list(error.worker_failures.values()) if isinstance(error, WorkerGroupError) else [error]
        for own in filter(None, map(own_error, failures)):
            raise own from None
        # When one rank fails, the others fail for having lost it, and either may be reported first.
        yield "\n".join(dict.fromkeys(map(whole_message, failures or [error])))


class _Watch:
    """What the driver does while one set of workers trains."""

    def __init__(
        self, plan: Plan, cluster: Cluster, recorder: Recorder, meter: Meter, asked: threading.Event, first: int
    ) -> None:
        self._plan, self._cluster, self._recorder, self._meter = plan, cluster, recorder, meter
        self._asked, self._first, self._working = asked, first, False
        self.board = Board()
        self.witnesses: list[dict[str, Any]] = []

    def read_board(self) -> None:
        for event in self.board.take():
            match event:
                case Working():
                    self._working = True
                case Measured(step, metrics):
                    self._recorder.measured(step, metrics)
                    note = f"loss {metrics['loss']:.4g}, {metrics['images_per_second']:,.0f} images/s"
                    self._meter.update(step - self._first, self._first, note)
                case Saved():
                    self._recorder.saved()
                case Previewed(step, png):
                    self._recorder.file(f"step-{step:08d}.png", png, "previews")
                case Witness():
                    self.witnesses.append(event._asdict())

    def __call__(self) -> None:
        self.read_board()
        if self._asked.is_set():
            if not self._working:
                raise KeyboardInterrupt
            self.board.halt()
        self._cluster.check_room(self._plan)


def fit(course: Course, feed: Feed, cluster: Cluster, recorder: Recorder) -> None:
    """Train to the recipe's last step. SIGTERM or Ctrl-C saves a checkpoint, and then raises KeyboardInterrupt."""
    first, steps, tries, shared = course.start, course.recipe.steps, 0, ray.put(feed)
    wanted = course.plan
    with Meter("Training", steps, "steps") as meter, recorder.sending():
        meter.starting_workers()
        while True:
            causes = []
            with postponed_interrupt() as asked:
                watch = _Watch(course.plan, cluster, recorder, meter, asked, first)
                try:
                    causes = list(conducted(partial(_run_workers, course, shared, watch.board), watch))
                except Shrunk:
                    pass
                finally:
                    watch.read_board()
            start = course.checkpoints.last_whole(steps)
            if asked.is_set():
                say(f"The checkpoint of step {start:,} is saved." if start else "There is no checkpoint yet.")
                raise KeyboardInterrupt
            if start == steps:
                break
            tries = (tries if start == course.start else 0) + bool(causes)
            if tries == MAX_TRIES:
                raise Stopped(f"Training failed {tries} times after step {start:,}. The last time:\n{causes[0]}")
            say(f"A worker was lost, or failed. Going on from step {start:,}.")
            course = replace(course, start=start, plan=cluster.replan(wanted, lambda: None, course.plan))
    (course.checkpoints.folder / _RAY_FOLDER).remove()
    witnesses = sorted(watch.witnesses, key=lambda each: each["rank"])
    recorder.file("workers.json", json.dumps(witnesses, indent=2).encode())
