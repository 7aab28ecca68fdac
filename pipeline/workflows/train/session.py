"""One training run, from its images to its registered version. `train` and `retrain` each make one."""

import hashlib
import json
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import ray

from pipeline.configuration import to_yaml
from pipeline.data.datasets.sources import ImageSource, find_images
from pipeline.data.images.transforms import sides
from pipeline.data.storage.lease import Lease
from pipeline.data.storage.location import Location
from pipeline.errors import Refused
from pipeline.networks.prior import CARD, PriorConfig, read_card
from pipeline.runtime.cluster.connect import Cluster
from pipeline.runtime.console import count, duration, log
from pipeline.runtime.places import home, persistent_path
from pipeline.runtime.tracking import lineage, versions
from pipeline.runtime.tracking.registry import Pinned, earlier_editions
from pipeline.runtime.tracking.runs import MlflowFault, Tracking
from pipeline.training.checkpoints import Checkpoints
from pipeline.training.dataset import TrainDataset
from pipeline.training.dataset_index import DatasetIndex, index_dataset
from pipeline.training.graininess import grain_warning
from pipeline.training.learner import Hyperparameters
from pipeline.training.logger import AsyncLogger
from pipeline.training.loop import TrainLoopConfig
from pipeline.training.trainer import fit
from pipeline.training.validation import Validation
from pipeline.units import UNIT, ValueRange
from pipeline.workflows.common.config import Summary
from pipeline.workflows.train.config import COMPILED_STEPS, TrainConfig
from pipeline.workflows.train.recipe import channels_of, new_card, resolved, run_settings


@dataclass(frozen=True, kw_only=True)
class TrainSummary(Summary):
    model: str
    """The registered version, as models:/name/3."""
    champion: bool
    run: str
    run_id: str
    """The run's id in MLflow."""
    steps: int
    resumed_from: int
    checkpoints: str
    tracking_uri: str
    seconds: float

    def _lines(self) -> list[str]:
        done = f"Trained {count(self.steps - self.resumed_from, 'step')} in {duration(self.seconds)}."
        alias = f"{self.model.rpartition('/')[0]}@{versions.CHAMPION}"
        return [
            done
            if self.resumed_from < self.steps
            else f"Nothing to train: {self.run} has had its {count(self.steps, 'step')}.",
            f"Model:       {self.model}, " + (f"which is {alias}" if self.champion else f"while {alias} is unchanged"),
            f"MLflow:      run {self.run_id} at {self.tracking_uri}",
            f"Checkpoints: {self.checkpoints}",
        ]


class TrainingSession:
    """Where a job trains: its MLflow, its checkpoints, its images and its workers, all checked."""

    def __init__(self, config: TrainConfig, cluster: Cluster, inputs: Mapping[str, Location] = {}) -> None:
        self.tracking, self.cluster = Tracking(), cluster
        self.root, own = checkpoints_and_own_folder(config)
        self._input = Location.parse(config.input, "input")
        self._source = find_images(self._input, own)
        self.plan = config.plan(cluster, most=config.batch_size)
        if self.plan.workers > config.batch_size:
            raise Refused(
                f"batch_size is {config.batch_size}, too few for {self.plan.workers} workers. It is shared by all."
            )
        self.tracking.check()
        first = self._source.root / self._source.chunks[0].name
        cluster.start({"input": first, **inputs}, {"checkpoints": self.root}, config.plugins)
        for note in self._source.notes:
            log(note)

    def _continued(self, config: TrainConfig) -> TrainConfig:
        """A named run keeps the optimiser and the rate that it began with, unless they are given."""
        earlier = Checkpoints(self.root / config.run).settings() if config.run else {}
        kept = {key: earlier[key] for key in ("optimiser", "learning_rate") if key in earlier}
        return config.model_copy(update={key: each for key, each in kept.items() if key not in config.model_fields_set})

    def _loop_config(
        self,
        config: TrainConfig,
        card: PriorConfig,
        start: int,
        init: Pinned | None,
        held_out: DatasetIndex,
        checkpoints: Checkpoints,
        lease: Lease,
    ) -> TrainLoopConfig:
        assert config.loss is not None
        rate, long = config.rate(bool(init)), config.steps - start >= COMPILED_STEPS
        return TrainLoopConfig(
            Hyperparameters(
                card,
                config.loss,
                config.steps,
                config.batch_size,
                rate,
                config.seed,
                config.optimiser,
                config.dropout,
                config.ema_half_life,
            ),
            start,
            ray.put(init.prior.network.state_dict()) if init else None,
            checkpoints,
            lease,
            *config.interval(),
            config.previews,
            self.plan,
            self.cluster.requirements,
            Validation.of(held_out, card, config.seed),
            None if config.micro_batch == "auto" else config.micro_batch,
            self.plan.gpu and long if config.compile == "auto" else config.compile,
        )

    def index_dataset(
        self, config: TrainConfig, init: Pinned | None, units: ValueRange | None, by_pixels: bool = False
    ) -> DatasetIndex:
        classes = init.prior.card.classes if init else None
        conditional = bool(classes) if init else config.conditional
        images = index_dataset(self._source, conditional, self.plan.cores, classes, by_pixels, units)
        if lost := len(images.failures):
            told = "{} cannot be read, such as {}: {}".format(count(lost, "image"), *images.failures[0]).rstrip(".")
            # Training on what is left would cost as much as on all, and the result could become the champion.
            if lost > len(images) and unreadable(config, images)["too_many_failed"]:
                raise Refused(f"{told}. That is most of input. Fix them, or raise max_failed_rows.")
            log(f"{told}. Going on with the rest.")
        images.survey.check(images.units)
        for note in images.notes():
            log(note)
        return images

    def _named(
        self, config: TrainConfig, images: DatasetIndex, init: Pinned | None
    ) -> tuple[str, TrainConfig, dict[str, Any]]:
        """The run's name, its config with nothing left open, and the settings that its weights depend on."""
        config = resolved(self._continued(config), images, init)
        settings = run_settings(config) | {"dataset": images.digest} | ({"init": init.digest} if init else {})
        digest = hashlib.sha256(json.dumps([settings, config.steps], sort_keys=True).encode()).hexdigest()
        name = config.run or f"{config.name}-{digest[:10]}"
        return name, config.model_copy(update={"run": name}), settings

    def as_begun(self, init: Pinned | None, run_of: Callable[[Pinned], str]) -> Pinned | None:
        """`init`, or the earlier edition of a built-in prior from which this run was begun."""
        for edition in earlier_editions(init):
            if init and Checkpoints(self.root / run_of(edition)).settings().get("init") == edition.digest:
                log(f"{init.uri} has newer weights. This run keeps {edition.uri}, which it was started with.")
                return edition
        return init

    def train(
        self,
        config: TrainConfig,
        images: DatasetIndex,
        held_out: DatasetIndex,
        init: Pinned | None,
        began: float,
        job: str = "train",
        tags: Mapping[str, str] = {},
    ) -> TrainSummary:
        """Start the run, resume it, or find it done. `tags` go on its version, as that is made."""
        init = self.as_begun(init, lambda edition: self._named(config, images, edition)[0])
        name, config, settings = self._named(config, images, init)
        assert config.size is not None
        shape = channels_of(config, images, held_out, init), *sides(config.size)
        checkpoints = Checkpoints(self.root / name)
        checkpoints.earlier_run(settings)

        with self.cluster.leased("checkpoints", checkpoints.folder, f"run {name}") as lease:
            earlier, start = checkpoints.earlier_run(settings), checkpoints.last_whole(config.steps)
            with self.tracking.run(job, name, earlier) as run:
                checkpoints.record_run(settings, run.id)
                described = {"digest": images.digest, "images": len(images), "unreadable": len(images.failures)}
                pinned = {"pinned": {"uri": init.uri, "digest": init.digest}} if init else {}
                run.log_params(config.recorded().model_dump(mode="json") | {"dataset": described} | pinned)
                run.log_files({"config.yaml": to_yaml(config.recorded()).encode()})
                lineage.log_dataset(run, "training", self._input, images.digest, len(images))
                if len(held_out):
                    lineage.log_dataset(run, "validation", held_out.root, held_out.digest, len(held_out))
                if init:
                    lineage.log_model_input(run, init.uri, init.digest)
                if images.failures:
                    run.log_files({"unreadable.json": json.dumps(dict(images.failures), indent=2).encode()})
                logger = AsyncLogger(checkpoints, run)
                if start < config.steps:
                    resuming = f", from step {start:,}" if start else ""
                    held = f", and {len(held_out):,} for validation" if len(held_out) else ""
                    data = f"{count(len(images), 'image')} {_described(shape, images.units)}{held}"
                    log(f"Run {name}: {data}, on {self.plan}{resuming}.")
                    dataset = TrainDataset(
                        images,
                        shape,
                        config.patches,
                        config.seed,
                        sectioned=checkpoints.is_sectioned(),
                        augmentation=config.augment,
                    )
                    card = (
                        read_card(checkpoints.read(start, (CARD,))[CARD], CARD)
                        if start
                        else new_card(config, dataset, init)
                    )
                    loop_config = self._loop_config(config, card, start, init, held_out, checkpoints, lease)
                    examples = (config.steps - start) * config.batch_size
                    dataset = dataset.kept_if_small(examples, self.plan.cores)
                    for note in dataset.notes():
                        log(note)
                    if not start and (warning := grain_warning(dataset)):
                        log(warning)
                    fit(loop_config, dataset, self.cluster, logger)
                try:
                    logger.send()
                    lease.confirm()
                    model, champion = versions.register(run, config.name, f"step-{config.steps}", tags)
                except MlflowFault:
                    log(f"The weights are safe in {checkpoints.folder}. The same command will register them.")
                    raise
        return TrainSummary(
            model=model,
            champion=champion,
            run=name,
            run_id=run.id,
            steps=config.steps,
            resumed_from=start,
            checkpoints=str(checkpoints.folder),
            tracking_uri=str(self.tracking),
            seconds=time.monotonic() - began,
            **unreadable(config, images, held_out),
        )


def _described(shape: tuple[int, int, int], units: ValueRange) -> str:
    channels, height, width = shape
    size = f"at size {height if height == width else [height, width]}"
    size = size if channels in (1, 3) else f"of {channels:,} channels {size}"
    return size if units == UNIT else f"{size} in the range {units}"


def checkpoints_and_own_folder(config: TrainConfig) -> tuple[Location, Location]:
    """The second holds all that the job writes, and is never read as input."""
    if config.checkpoints:
        return (root := persistent_path(config.checkpoints, "checkpoints")), root
    return (own := home("Set checkpoints")) / "checkpoints", own


def find_external(place: str | float | None, key: str) -> ImageSource | None:
    """Find the images that a key such as `validation` names, or None if its value is not a place."""
    try:
        return find_images(Location.parse(place, key)) if isinstance(place, str) else None
    except Refused as error:
        raise Refused(re.sub("^input ", f"{key} ", str(error))) from error


def unreadable(config: TrainConfig, *parts: DatasetIndex) -> dict[str, Any]:
    """The fields of a summary that tell of files which could not be read."""
    failures = tuple(failure for part in parts for failure in part.failures)
    tolerated = config.tolerates(len(failures), sum(map(len, parts)) + len(failures))
    return {"failed": len(failures), "failures": failures, "too_many_failed": not tolerated}
