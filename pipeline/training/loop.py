"""What each Ray Train worker runs."""

import hashlib
import math
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import ray.train
import torch
import torch.distributed as dist

from pipeline.data.storage.lease import Lease
from pipeline.errors import Stopped
from pipeline.networks.acceleration.optimise import quickest_type
from pipeline.networks.prior import WEIGHTS, read_tensors, weight_shapes, weights_digest
from pipeline.runtime.cluster.events import POLL_SECONDS, EventQueue
from pipeline.runtime.cluster.requirements import NodeRequirements
from pipeline.runtime.cluster.resources import Plan
from pipeline.runtime.devices import TYPES, free_bytes, reuse_freed_memory
from pipeline.training.backend import claim_device
from pipeline.training.batch import Batch
from pipeline.training.checkpoints import STATE, Checkpoints
from pipeline.training.dataset import unpack_batches
from pipeline.training.divergence import DivergenceCheck
from pipeline.training.learner import Hyperparameters, Learner
from pipeline.training.previews import Previews
from pipeline.training.replicas import adopt_first_ranks_weights, common_precision
from pipeline.training.saving import Saver
from pipeline.training.validation import Validation

MAX_STEPS_UNCHECKED = 20
PREEMPTION_CHECK_SECONDS = 1.0
VALIDATIONS, LEAST_STEPS_UNVALIDATED = 20, 200


class Working(NamedTuple):
    """A worker has begun its first step, so from now on there is something to save."""


class Measured(NamedTuple):
    step: int
    metrics: dict[str, float]


class Saved(NamedTuple):
    step: int


class Previewed(NamedTuple):
    step: int
    png: bytes


class ReplicaChecksum(NamedTuple):
    """Digests that show the workers to have had different work, and to have ended alike."""

    rank: int
    last_images: str
    last_noise: str
    weights: str


@dataclass(frozen=True)
class TrainLoopConfig:
    """Training from the checkpoint at `start` (at 0, from `init` or nothing) to the recipe's last step."""

    hyperparameters: Hyperparameters
    start: int
    init: "ray.ObjectRef[dict[str, torch.Tensor]] | None"
    checkpoints: Checkpoints
    lease: Lease
    every_steps: int | None
    every_seconds: float | None
    previews: bool
    plan: Plan
    requirements: NodeRequirements
    validation: Validation | None
    micro_batch: int | None
    compiled: bool


def _batches(loop_config: TrainLoopConfig) -> Iterator[tuple[Batch, float]]:
    """Each step's batch, and the seconds spent waiting for it."""
    card = loop_config.hyperparameters.card
    blocks = ray.train.get_dataset_shard("train").iter_batches(batch_size=None, batch_format="pyarrow")
    batches = (batch for block in blocks for batch in unpack_batches(block, (card.channels, *card.size)))
    asked = time.perf_counter()
    for step, batch in zip(range(loop_config.start + 1, loop_config.hyperparameters.steps + 1), batches, strict=True):
        if batch.step != step:
            raise Stopped(f"Ray Data delivered the images of step {batch.step} at step {step}. Run the job again.")
        yield batch, time.perf_counter() - asked
        asked = time.perf_counter()


def _listen(events: EventQueue, halted: threading.Event, leaving: threading.Event) -> None:
    while not leaving.wait(POLL_SECONDS):
        if events.halted():
            halted.set()


def train_worker(loop_config: TrainLoopConfig, events: EventQueue) -> None:
    device = claim_device(loop_config.plan, loop_config.requirements)
    reuse_freed_memory()
    parameters = sum(map(math.prod, weight_shapes(loop_config.hyperparameters.card, "").values()))
    precision = common_precision(TYPES.get(loop_config.plan.precision) or quickest_type(parameters, device), device)
    learner = Learner(
        loop_config.hyperparameters, device, precision, loop_config.plan.workers, loop_config.compiled, events.notify
    )
    learner.micro_batch_size = loop_config.micro_batch or learner.examples_that_fit(
        free_bytes(device, loop_config.plan)
    )
    if loop_config.start:
        files = loop_config.checkpoints.read(loop_config.start)
        learner.resume(read_tensors(files[STATE], STATE), read_tensors(files[WEIGHTS], WEIGHTS))
    elif loop_config.init:
        learner.begin_with(ray.get(loop_config.init))
    halted, leaving = threading.Event(), threading.Event()
    threading.Thread(target=_listen, args=(events, halted, leaving), daemon=True).start()
    try:
        _train(loop_config, events, learner, device, halted)
    finally:
        leaving.set()


def _train(
    loop_config: TrainLoopConfig, events: EventQueue, learner: Learner, device: torch.device, halted: threading.Event
) -> None:
    hyperparameters, workers, rank = loop_config.hyperparameters, loop_config.plan.workers, dist.get_rank()
    previews = Previews(lambda step, png: events.put(Previewed(step, png), wait=True))
    saver = Saver(loop_config.checkpoints, loop_config.lease, lambda step: events.put(Saved(step), wait=True))
    validated, patience = loop_config.start, max(LEAST_STEPS_UNVALIDATED, hyperparameters.steps // VALIDATIONS)
    interval = min(MAX_STEPS_UNCHECKED, max(1, hyperparameters.steps // 20))
    losses, loss, waited, reported = torch.zeros(2, device=device), 0.0, 0.0, loop_config.start
    divergence = DivergenceCheck()
    since = saved = asked = time.perf_counter()

    for batch, wait in _batches(loop_config):
        if batch.step == loop_config.start + 1:
            events.put(Working())
        losses += torch.stack([learner.step(batch), learner.untrained_loss])
        waited += wait
        step, last = batch.step, batch.step == hyperparameters.steps
        due = last or (loop_config.every_steps is not None and step % loop_config.every_steps == 0)
        # On a CPU, reading costs nothing, and 20 steps may take longer than SIGTERM allows.
        if loop_config.plan.gpu and step % interval and not due:
            continue
        # Only these steps read from the device. All ranks get the same sums, so they stop and save together.
        now = time.perf_counter()
        late = loop_config.every_seconds is not None and now - saved >= loop_config.every_seconds
        own = [waited, late, halted.is_set(), now - asked >= PREEMPTION_CHECK_SECONDS]
        sums = torch.cat([losses, torch.tensor(own, device=device)])
        dist.all_reduce(sums)
        new_loss, untrained_loss, total_wait, any_late, any_halted, any_asking = sums.tolist()
        losses, loss = torch.zeros_like(losses), loss + new_loss
        if any_asking:
            # Every rank must ask at the same step. Ray drains a node that has had SIGTERM, or notice of its end.
            any_halted, asked = any_halted or ray.train.get_preemption_info() is not None, time.perf_counter()
        saving = due or any_late > 0 or any_halted > 0
        reporting = saving or not step % interval
        drift = _synchronise(learner) if reporting and workers > 1 else 0.0
        fault = divergence.verdict(step, new_loss, untrained_loss, last)
        if not fault and saving and not all(each.isfinite().all() for each in learner.network.parameters()):
            fault = "The weights were not finite"
        if fault:
            saver.finish()
            dist.barrier()
            raise Stopped(_diverged(loop_config, fault, step))
        saver.check()
        if not reporting:
            continue
        steps, seconds = step - reported, time.perf_counter() - since
        metrics = {
            "loss": loss / steps,
            "images_per_second": steps * hyperparameters.batch_size / seconds,
            "data_wait_share": min(1.0, total_wait / workers / seconds),
            "learning_rate": hyperparameters.rate(step),
            **({"weight_drift": drift} if workers > 1 else {}),
        }
        if last:
            _post_checksum(events, learner, batch)
        if rank == 0:
            provenance = {**hyperparameters.card.provenance, "step": step}
            prior = learner.prior(hyperparameters.card.model_copy(update={"provenance": provenance}))
            if loop_config.validation and not any_halted and (saving or step - validated >= patience):
                metrics["validation_error"], validated = loop_config.validation.error(prior, device), step
            events.put(Measured(step, metrics))
            if saving:
                saver.start(step, prior, learner.state())
            if last or any_halted:
                saver.finish()
            if saving and loop_config.previews and not any_halted:
                previews.start(step, prior, last)
        if any_halted:
            # No rank leaves before the checkpoint is whole: its node would go, and Ray Train would end the others.
            dist.barrier()
            return
        loss, waited, reported, since = 0.0, 0.0, step, time.perf_counter()
        saved = since if saving else saved


def _synchronise(learner: Learner) -> float:
    """Give every rank the weights of the first. Returns the most that any weight of any rank had drifted."""
    drift = adopt_first_ranks_weights(learner.network)
    dist.all_reduce(drift, dist.ReduceOp.MAX)
    return drift.item()


def _post_checksum(events: EventQueue, learner: Learner, batch: Batch) -> None:
    seen = (batch.images, learner.noise(batch)[1].cpu().numpy())
    images, noise = (hashlib.sha256(each.tobytes()).hexdigest() for each in seen)
    events.put(ReplicaChecksum(dist.get_rank(), images, noise, weights_digest(learner.network)), wait=True)


def _diverged(loop_config: TrainLoopConfig, fault: str, step: int) -> str:
    kept = loop_config.checkpoints.steps()
    stays = f"The checkpoint of step {kept[-1]} stays" if kept else "There is no checkpoint yet"
    return (
        f"{fault} by step {step}, so all workers stopped, and nothing is registered. {stays}. "
        f"Try a lower learning_rate than {loop_config.hyperparameters.learning_rate:g}."
    )
