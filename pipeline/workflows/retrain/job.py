"""Train a challenger from the champion, and promote it if it is better."""

import hashlib
import json
import re
import time
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field, field_validator

from pipeline.data.datasets.sources import ImageSource
from pipeline.data.images.codec import LOCKED
from pipeline.data.storage.lease import Lease, leased
from pipeline.data.storage.listing import list_input
from pipeline.data.storage.location import Location
from pipeline.errors import Refused
from pipeline.evaluation.comparison import Comparison
from pipeline.runtime.console import count, log
from pipeline.runtime.tracking import versions
from pipeline.runtime.tracking.registry import Pinned
from pipeline.runtime.tracking.versions import Version
from pipeline.training import holdout
from pipeline.training.dataset_index import DatasetIndex, index_dataset
from pipeline.workflows.common.config import PathOrUri, Summary, started
from pipeline.workflows.retrain.last_look import LastLook, digest_of_stamps
from pipeline.workflows.retrain.promotion import ATTEMPT, DECISION, Decision, decide, pin_champion
from pipeline.workflows.train.config import TrainConfig, share_or_place
from pipeline.workflows.train.recipe import LATER_SETTINGS, SETTINGS, conflicting_keys, known_range, pin_init
from pipeline.workflows.train.session import TrainingSession, checkpoints_and_own_folder, find_external

MIN_HELD_OUT = 2
RUN = "scorepipe.run"
Outcome = tuple[Decision, str, Comparison | None]
UNCHANGED: Outcome = ("unchanged", "the data and the settings are those of the last attempt.", None)


class RetrainConfig(TrainConfig):
    holdout: Annotated[float, Field(gt=0, lt=1)] | PathOrUri = Field(
        0.1, description="The fraction of `input` that is never trained on, or a place that holds such images."
    )
    init: PathOrUri | None = Field(None, description="A model to start from while `name` has no champion.")
    validation: None = Field(None, description="Not for this job: validation_error is that of `holdout`.")
    recheck: bool = Field(
        True, description="Read every image to see if any has changed. false trusts sizes and modification times."
    )

    @field_validator("holdout", mode="before")
    @classmethod
    def _a_number_is_a_share(cls, value: Any) -> Any:
        if (value := share_or_place(value, "between 0 and 1")) == 0:
            raise ValueError("it is 0, but must be a fraction between 0 and 1, such as 0.1, or a place")
        return value


@dataclass(frozen=True, kw_only=True)
class RetrainSummary(Summary):
    decision: Decision
    reason: str
    model: str
    """The challenger: this attempt's, or with `unchanged`, the last one's."""
    champion: str | None
    """The champion after the decision."""
    comparison: Comparison | None
    run_id: str
    seconds: float

    def _lines(self) -> list[str]:
        headline = {"unchanged": "Nothing to do", "first": "Promoted"}.get(self.decision, self.decision.title())
        return [
            f"{headline}: {self.reason}",
            f"Challenger: {self.model}, from the MLflow run {self.run_id}",
            f"Champion:   {self.champion or 'none'}",
        ]


def retrain(config: RetrainConfig) -> RetrainSummary:
    """Train a challenger from the champion, and make it the champion if it is better on held-out images."""
    began, name = time.monotonic(), config.name
    with started(config) as cluster:
        # Before anything is read, so that a file which changes meanwhile is read again by the next job.
        stamps = _stamps(config)
        apart = find_external(config.holdout, "holdout")
        session = TrainingSession(config, cluster, {"holdout": apart.root / apart.chunks[0].name} if apart else {})
        folder = session.root / ".retrain" / name
        with leased(folder, f"name {name}", log) as lease, session.tracking.reaching() as client:
            look, last = None if config.recheck else LastLook.read(folder), _last_attempt(session, name)
            outcome = UNCHANGED
            if not (look and last and DECISION in last.tags and look[:2] == (stamps, last.tags[ATTEMPT])):
                outcome, last, look = _attempt(session, config, apart, last, lease, stamps)
                # Unlocking a file changes neither its size nor its time.
                if not config.recheck and not any(cause == LOCKED for _, cause in look.failures):
                    look.write(folder)
            decision, reason, comparison = outcome
            champion = versions.champion_of(client, name)
    return RetrainSummary(
        decision=decision,
        reason=reason,
        model=last.uri,
        champion=None if champion is None else f"models:/{name}/{champion}",
        comparison=comparison,
        run_id=last.run_id,
        seconds=time.monotonic() - began,
        failed=len(look.failures),
        failures=tuple(look.failures),
        too_many_failed=not config.tolerates(len(look.failures), look.images + len(look.failures)),
    )


def _stamps(config: RetrainConfig) -> str:
    own = checkpoints_and_own_folder(config)[1]
    places = {key: Location.parse(text, key) for key, text in config.inputs().items()}
    settings = _settings(config), config.recorded().holdout
    return digest_of_stamps(settings, (list_input(place, own, key, stamped=True) for key, place in places.items()))


def _attempt(
    session: TrainingSession,
    config: RetrainConfig,
    apart: ImageSource | None,
    last: Version | None,
    lease: Lease,
    stamps: str,
) -> tuple[Outcome, Version, LastLook]:
    """Read the images, and train a challenger unless they and the settings are those of the last attempt."""
    champion = pin_champion(session, config.name)
    start = champion or pin_init(config)
    # Two priors can be compared only in one range.
    units = champion.prior.card.units if champion else known_range(config, start)
    if config.range and config.range != units:
        log(f"The challenger keeps the champion's range, {units}. For another, choose a new name.")
    images = session.index_dataset(config, start, units, by_pixels=True)
    if apart:
        held_out = index_dataset(apart, False, session.plan.cores, by_pixels=True, units=images.units)
        training = holdout.apart_from(images, held_out)
    else:
        training, held_out = holdout.split(images, float(config.holdout))
    compared = holdout.to_compare(held_out)
    _check_split(config, training, compared)

    attempt, outcome = _fingerprint(config, training, held_out), UNCHANGED
    if last and DECISION not in last.tags:
        outcome, start = decide(session, config, last, compared, lease), pin_champion(session, config.name)
    if last is None or last.tags[ATTEMPT] != attempt:
        if outcome != UNCHANGED and last:
            log(f"An earlier job left {last.uri} undecided. It is now {outcome[0]}: {outcome[1]}")
        last = _challenge(session, config, training, compared, start, attempt, last)
        outcome = decide(session, config, last, compared, lease)
    return (
        outcome,
        last,
        LastLook(stamps, attempt, len(training) + len(held_out), training.failures + held_out.failures),
    )


def _challenge(
    session: TrainingSession,
    config: RetrainConfig,
    images: DatasetIndex,
    held_out: DatasetIndex,
    start: Pinned | None,
    attempt: str,
    last: Version | None,
) -> Version:
    if start and (conflicts := conflicting_keys(config, start.prior.card, keeps_size=True)):
        log(f"The challenger keeps the {' and '.join(conflicts)} of {start.uri}. For others, choose a new name.")
    # Its priors are in MLflow, and a folder for every night would fill the storage.
    if last and re.fullmatch(r"\w[\w.-]*", last.tags.get(RUN, "")) and (session.root / last.tags[RUN]).exists():
        (session.root / last.tags[RUN]).remove()

    def run_of(start: Pinned | None) -> str:
        # The key includes the attempt before, so that reverted data starts a new run and resumes no old one.
        key = json.dumps([attempt, images.digest, start and start.digest, last and last.number])
        return f"{config.run or config.name}-{hashlib.sha256(key.encode()).hexdigest()[:10]}"

    start = session.as_begun(start, run_of)
    run = run_of(start)
    tags = {ATTEMPT: attempt, RUN: run}
    # Two priors can be compared only at one size.
    config = config.model_copy(update={"run": run, "size": None if start else config.size})
    model = session.train(config, images, held_out, start, time.monotonic(), "retrain", tags).model
    return next(each for each in versions.all_versions(session.tracking.client, config.name) if each.uri == model)


def _last_attempt(session: TrainingSession, name: str) -> Version | None:
    return next(
        (each for each in versions.all_versions(session.tracking.client, name)[::-1] if ATTEMPT in each.tags), None
    )


def _check_split(config: RetrainConfig, training: DatasetIndex, compared: DatasetIndex) -> None:
    if len(compared) < MIN_HELD_OUT or not len(training):
        raise Refused(
            f"holdout is {config.recorded().holdout}, which leaves {count(len(training), 'image')} to train on and "
            f"{len(compared):,} to compare on. It takes 1 and {MIN_HELD_OUT}: add images, or change holdout."
        )


def _settings(config: RetrainConfig) -> str:
    settings = config.model_dump(mode="json", include={*SETTINGS, *LATER_SETTINGS, "steps"}, exclude_defaults=True)
    return json.dumps([config.sde.kind, settings], sort_keys=True)


def _fingerprint(config: RetrainConfig, training: DatasetIndex, held_out: DatasetIndex) -> str:
    """Of the settings as they were given, and of the images in any order. The champion is no part of it."""
    digest = hashlib.sha256(_settings(config).encode())
    for part in (training, held_out):
        order = np.lexsort((part.label, part.content))
        digest.update(repr((len(part), part.classes)).encode())
        digest.update(part.content[order].tobytes() + part.label[order].tobytes())
    return digest.hexdigest()
