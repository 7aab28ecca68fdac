"""A challenger against the champion: both are scored, the alias moves or stays, and MLflow gets the decision."""

import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Literal

import numpy as np

from pipeline.data.storage.lease import Lease
from pipeline.errors import Stopped
from pipeline.evaluation.comparison import Comparison, compare
from pipeline.inference.engine.batching import Batching, Reader
from pipeline.inference.engine.pool import run_pool
from pipeline.inference.engine.worker import Record
from pipeline.inference.tasks.score import ScoreTask
from pipeline.runtime.console import ProgressBar, log
from pipeline.runtime.tracking import registry, versions
from pipeline.runtime.tracking.registry import Pinned
from pipeline.runtime.tracking.runs import Point, Run
from pipeline.runtime.tracking.versions import Version
from pipeline.training.dataset_index import DatasetIndex
from pipeline.workflows.train.config import TrainConfig
from pipeline.workflows.train.session import TrainingSession

ATTEMPT, DECISION, REASON, AGAINST = (f"scorepipe.{tag}" for tag in ("attempt", "decision", "reason", "against"))
SHARD_ROWS = 1024

Decision = Literal["unchanged", "first", "promoted", "rejected"]


def pin_champion(session: TrainingSession, name: str) -> Pinned | None:
    number = versions.champion_of(session.tracking.client, name)
    return None if number is None else registry.pin(f"models:/{name}/{number}")


def _readers(images: DatasetIndex, batching: Batching) -> list[Reader]:
    def shards() -> Iterator[dict[int, set[tuple[int, int]]]]:
        for start in range(0, len(images), SHARD_ROWS):
            rows = defaultdict(set)
            for index in range(start, min(len(images), start + SHARD_ROWS)):
                rows[int(images.chunk[index])].add((int(images.row[index]), int(images.checksum[index])))
            yield rows

    return [
        partial(batching.chosen_pictures, images.root, {images.chunk_at(chunk): rows for chunk, rows in shard.items()})
        for shard in shards()
    ]


def _errors(
    session: TrainingSession, config: TrainConfig, model: Pinned, images: DatasetIndex, side: int
) -> np.ndarray | str:
    """The model's denoising errors (images, noise levels), or the reason why it cannot be scored."""
    plan, scores = session.plan.exact(), list[Record]()
    run_pool(
        _readers(images, Batching.of("auto", plan, len(images)).of_rows_with(side**2)),
        ScoreTask(("denoising_error",), config.seed),
        scores.extend,
        prior=model.prior,
        cluster=session.cluster,
        plan=plan,
        progress_bar=ProgressBar(f"Evaluating {model.uri}", len(images), "images"),
    )
    if len(scores) != len(images):
        raise Stopped("The held-out images changed during the job. Run it again.")
    scores.sort(key=lambda row: row["id"])
    faults = [row["error"] for row in scores if "error" in row]
    return faults[0] if faults else np.array([row["denoising_error"] for row in scores])


def _judge(
    session: TrainingSession, config: TrainConfig, champion: Pinned, challenger: Pinned, images: DatasetIndex
) -> tuple[str, Comparison | None]:
    shapes = [
        (card.channels, card.size, card.patches, card.range) for card in (champion.prior.card, challenger.prior.card)
    ]
    if shapes[0] != shapes[1]:
        return f"{champion.uri} became the champion meanwhile, and is of another size or kind.", None
    old, new = (_errors(session, config, each, images, max(shapes[0][1])) for each in (champion, challenger))
    if isinstance(old, str):
        raise Stopped(f"The champion {champion.uri} cannot be scored on a held-out image: {old}")
    if isinstance(new, str):
        return f"it cannot be scored on a held-out image: {new}", None
    found = compare(old, new)
    return (
        f"its denoising error is {found.challenger:.4g}, against {found.champion:.4g} for {champion.uri}. "
        f"That is a gain of {found.gain:.2%} (95%: {found.interval[0]:.2%} to {found.interval[1]:.2%}) "
        f"on {found.images:,} held-out images."
    ), found


def decide(
    session: TrainingSession, config: TrainConfig, challenger: Version, images: DatasetIndex, lease: Lease
) -> tuple[Decision, str, Comparison | None]:
    """The decision is recorded last, so a job that is killed before that leaves it to the next."""
    client, name, comparison = session.tracking.client, challenger.name, None
    run = Run(client, challenger.run_id, client.get_run(challenger.run_id).info.artifact_uri)

    def tag(key: str, value: str) -> None:
        client.set_model_version_tag(name, str(challenger.number), key, value)
        client.set_tag(run.id, key, value)

    champion = pin_champion(session, name)
    decision: Decision = "promoted"
    if champion is None or champion.uri == challenger.uri:
        decision = "first" if versions.set_champion(client, name, challenger.number) is None else "promoted"
        reason = challenger.tags.get(
            REASON, "it is the first champion." if decision == "first" else "it was made the champion by hand."
        )
    else:
        if not any(each.uri == champion.uri and ATTEMPT in each.tags for each in versions.all_versions(client, name)):
            log(f"{champion.uri} is not from retrain. If it was trained on the held-out images, that favours it.")
        reason, comparison = _judge(session, config, champion, registry.pin(challenger.uri), images)
        if comparison:
            numbers = {
                "champion.denoising_error": comparison.champion,
                "challenger.denoising_error": comparison.challenger,
                "gain": comparison.gain,
                "gain.low": comparison.interval[0],
                "gain.high": comparison.interval[1],
                "held_out_images": comparison.images,
            }
            run.log_metrics([Point(config.steps, numbers, time.time())])
        tag(AGAINST, champion.uri)
        tag(REASON, reason)
        lease.confirm()
        if not (comparison and comparison.better):
            decision = "rejected"
        elif f"models:/{name}/{versions.champion_of(client, name)}" != champion.uri:
            decision, reason = (
                "rejected",
                f"the champion was moved away from {champion.uri} while the two were compared.",
            )
        else:
            versions.set_champion(client, name, challenger.number)
    tag(REASON, reason)
    client.set_tag(run.id, DECISION, decision)
    tag(DECISION, decision)
    return decision, reason, comparison
