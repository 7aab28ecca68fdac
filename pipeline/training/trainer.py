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
from pipeline.runtime.cluster.connect import Cluster, ClusterShrank
from pipeline.runtime.cluster.events import EventQueue
from pipeline.runtime.cluster.resources import Plan
from pipeline.runtime.cluster.supervisor import own_error, supervised, whole_message
from pipeline.runtime.console import ProgressBar, log
from pipeline.runtime.signals import postponed_interrupt
from pipeline.training.backend import CheckedGpuConfig
from pipeline.training.dataset import BLOCK_BYTES, TrainDataset
from pipeline.training.logger import AsyncLogger
from pipeline.training.loop import Measured, Previewed, ReplicaChecksum, Saved, TrainLoopConfig, Working, train_worker

_RAY_FOLDER = "ray"
BLOCKS_AHEAD = 4
MAX_TRIES = 4
"""Training gives up after this many failures from one and the same checkpoint."""


def _run_workers(
    loop_config: TrainLoopConfig, dataset: "ray.ObjectRef[TrainDataset]", events: EventQueue
) -> Iterator[str]:
    """Yields why a worker was lost, if one was."""
    hyperparameters, plan, folder = loop_config.hyperparameters, loop_config.plan, loop_config.checkpoints.folder
    ahead = ExecutionResources.for_limits(object_store_memory=(BLOCKS_AHEAD * plan.workers + plan.cores) * BLOCK_BYTES)
    steps = range(loop_config.start + 1, hyperparameters.steps + 1)
    trainer = TorchTrainer(
        partial(train_worker, loop_config, events),
        scaling_config=ScalingConfig(
            num_workers=plan.workers, use_gpu=plan.gpu, resources_per_worker={"CPU": plan.cpus}
        ),
        torch_config=CheckedGpuConfig(plan=plan, requirements=loop_config.requirements) if plan.gpu else None,
        datasets={"train": ray.get(dataset).blocks(steps, hyperparameters.batch_size, plan.workers, plan.cores)},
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
        self,
        plan: Plan,
        cluster: Cluster,
        logger: AsyncLogger,
        progress_bar: ProgressBar,
        asked: threading.Event,
        first: int,
    ) -> None:
        self._plan, self._cluster, self._logger, self._meter = plan, cluster, logger, progress_bar
        self._asked, self._first, self._working = asked, first, False
        self.events = EventQueue()
        self.checksums: list[dict[str, Any]] = []

    def read_events(self) -> None:
        for event in self.events.drain():
            match event:
                case Working():
                    self._working = True
                case Measured(step, metrics):
                    self._logger.measured(step, metrics)
                    note = f"loss {metrics['loss']:.4g}, {metrics['images_per_second']:,.0f} images/s"
                    self._meter.update(step - self._first, self._first, note)
                case Saved():
                    self._logger.saved()
                case Previewed(step, png):
                    self._logger.file(f"step-{step:08d}.png", png, "previews")
                case ReplicaChecksum():
                    self.checksums.append(event._asdict())

    def __call__(self) -> None:
        self.read_events()
        if self._asked.is_set():
            if not self._working:
                raise KeyboardInterrupt
            self.events.halt()
        self._cluster.check_room(self._plan)


def fit(loop_config: TrainLoopConfig, dataset: TrainDataset, cluster: Cluster, logger: AsyncLogger) -> None:
    """Train to the recipe's last step. SIGTERM or Ctrl-C saves a checkpoint, and then raises KeyboardInterrupt."""
    first, steps, tries, shared = loop_config.start, loop_config.hyperparameters.steps, 0, ray.put(dataset)
    wanted = loop_config.plan
    with ProgressBar("Training", steps, "steps") as progress_bar, logger.sending():
        progress_bar.starting_workers()
        while True:
            causes = []
            with postponed_interrupt() as asked:
                watch = _Watch(loop_config.plan, cluster, logger, progress_bar, asked, first)
                try:
                    causes = list(supervised(partial(_run_workers, loop_config, shared, watch.events), watch))
                except ClusterShrank:
                    pass
                finally:
                    watch.read_events()
            start = loop_config.checkpoints.last_whole(steps)
            if asked.is_set():
                log(f"The checkpoint of step {start:,} is saved." if start else "There is no checkpoint yet.")
                raise KeyboardInterrupt
            if start == steps:
                break
            tries = (tries if start == loop_config.start else 0) + bool(causes)
            if tries == MAX_TRIES:
                raise Stopped(f"Training failed {tries} times after step {start:,}. The last time:\n{causes[0]}")
            log(f"A worker was lost, or failed. Going on from step {start:,}.")
            loop_config = replace(loop_config, start=start, plan=cluster.replan(wanted, lambda: None, loop_config.plan))
    (loop_config.checkpoints.folder / _RAY_FOLDER).remove()
    checksums = sorted(watch.checksums, key=lambda each: each["rank"])
    logger.file("workers.json", json.dumps(checksums, indent=2).encode())
