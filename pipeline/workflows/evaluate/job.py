"""Score a prior on held-out images."""

import os
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

from pydantic import Field, PositiveInt

from pipeline.data.datasets.sources import find_images
from pipeline.data.images.transforms import sides
from pipeline.data.results.manifest import SUMMARY
from pipeline.diffusion.samplers import AnySampler, DPMSolver
from pipeline.errors import Refused, Stopped
from pipeline.evaluation.distances import LEAST_ROWS
from pipeline.evaluation.features import DINOV2, Features
from pipeline.inference.engine.batching import Batching, Reader
from pipeline.inference.engine.pool import run_pool
from pipeline.inference.engine.pool_job import RunStats
from pipeline.inference.engine.worker import BatchTask, Record
from pipeline.inference.tasks.nearest import Framing
from pipeline.inference.tasks.records import ResultRows
from pipeline.inference.tasks.sample import SampleTask
from pipeline.inference.tasks.score import MetricName, ScoreTask
from pipeline.networks.prior import PriorConfig
from pipeline.runtime.console import ProgressBar, log
from pipeline.runtime.tracking import versions
from pipeline.units import UNIT
from pipeline.workflows.common.config import IMAGES, MODEL, BatchConfig, PathOrUri, started
from pipeline.workflows.common.output_dir import Output
from pipeline.workflows.common.sizes import ScoredSize
from pipeline.workflows.common.summary import BatchSummary, publish
from pipeline.workflows.evaluate.samples import (
    DISTANCES,
    DescribeSamplesTask,
    add_distances,
    add_nearest,
    sample_section,
)
from pipeline.workflows.train.session import find_external

SHARD_ROWS = 1024
USUAL_SAMPLES, MAX_COMPARED = 5000, 100_000


class EvaluateConfig(BatchConfig):
    model: PathOrUri = Field(description=MODEL)
    input: PathOrUri = Field(description=IMAGES)
    output: PathOrUri = Field(description="The folder for summary.json and report.html.")
    metrics: tuple[MetricName, ...] = Field(("denoising_error",), min_length=1, description="What to measure.")
    size: ScoredSize | None = Field(
        None, description="The side to score at, or height and width, to compare priors. By default, the prior's own."
    )
    training: PathOrUri | None = Field(None, description="The prior's training images, to find each sample's nearest.")
    samples: int | None = Field(
        None,
        ge=LEAST_ROWS,
        le=MAX_COMPARED,
        description=f"How many to draw, if any. By default, half as many as images, up to {USUAL_SAMPLES:,}.",
    )
    sampler: AnySampler = Field(DPMSolver(), description="How they are drawn.")
    features: PathOrUri = Field(DINOV2, description="The DINOv2 model of the two distances: on the Hub, or a folder.")
    batch_size: PositiveInt | Literal["auto"] = Field("auto", description="Images that a worker scores at once.")
    limit: PositiveInt | None = Field(None, description="Only the first so many images, which may all be of one class.")


def evaluate(config: EvaluateConfig) -> BatchSummary:
    """Score a prior on held-out images, and tag its registered version with the scores."""
    began = time.monotonic()
    with started(config) as cluster:
        output = Output(config.output, "evaluate")
        source = find_images(output.read_from(config.input), output.folder).first(config.limit)
        training = find_external(config.training, "training")
        distances = [name for name in DISTANCES if name in config.metrics]
        count = config.samples or min(USUAL_SAMPLES, max(LEAST_ROWS, source.count // 2)) if distances or training else 0
        plan = config.plan(cluster, most=max(count, source.count)).exact()
        model = output.pin(config.model)
        size = sides(config.size) if config.size else model.prior.card.size
        _check(config, model.prior.card, source.count, bool(distances))
        output.check(_settings(config, count), (output.folder / SUMMARY).exists)
        place = config.features if config.features.startswith("hf://") else os.path.abspath(config.features)
        features = Features(place) if distances else None
        if features:
            features.check()
        inputs = {"input": source} | ({"training": training} if training else {})
        first = {key: each.root / each.chunks[0].name for key, each in inputs.items()}
        cluster.start(first, {"output": output.folder}, config.plugins)
        for note in (note for each in inputs.values() for note in each.notes):
            log(note)

        def on_workers(
            readers: Sequence[Reader], work: BatchTask, progress_bar: ProgressBar
        ) -> tuple[list[Record], RunStats]:
            rows: list[Record] = []
            return rows, run_pool(
                readers,
                work,
                rows.extend,
                prior=model.prior,
                cluster=cluster,
                plan=plan,
                progress_bar=progress_bar,
            )

        with output.claimed(config, cluster, None):
            batching = Batching.of(config.batch_size, plan, source.count).of_rows_with(size[0] * size[1])
            readers = [partial(batching.pictures, source.root, shard, False) for shard in source.shards(SHARD_ROWS)]
            work = ScoreTask(config.metrics, config.seed, size, features, thumbnails=bool(training))
            scores, stats = on_workers(readers, work, ProgressBar("Evaluating", source.count, "images"))
            findings, real, sections = work.findings(scores), [row for row in scores if "error" not in row], []
            if count and len(real) >= (2 * LEAST_ROWS if distances else 1):
                drawing = SampleTask(
                    config.sampler, size, None, None, 1, None, True, config.seed, ResultRows("", "png")
                )
                draws = partial(Batching.of(config.batch_size, plan, count).draws, range(count), size[0] * size[1])
                samples, _ = on_workers(
                    [draws], DescribeSamplesTask(drawing, features), ProgressBar("Sampling", count, "images")
                )
                samples.sort(key=lambda row: row["id"])
                # Leaving out the samples that went wrong would flatter the prior.
                for row in (row for row in samples if "error" in row):
                    raise Stopped(f"Sample {row['id']} cannot be drawn: {row['error']}")
                if distances:
                    add_distances(findings, distances, samples, real)
                if training:
                    if cluster.engine == "auto" and training.count > SHARD_ROWS:
                        cluster.start_ray()
                    cores = plan.cores if cluster.engine == "ray" else None
                    framing = Framing(model.prior.card.channels, size, model.prior.card.units)
                    sections.append(add_nearest(findings, training, samples, real, framing, cores))
                sections.append(sample_section(samples))
            elif count:
                findings.notes.append("  Too few images can be read to compare samples with.")
            if run := output.mlflow_run(needed=True):
                scored: dict[str, float | str] = {"images": findings.ok, "size": max(size)}
                versions.record_scores(run, model.uri, {**findings.metrics, **scored})
            return publish(
                "evaluate",
                "Evaluated",
                config,
                output,
                findings,
                lambda: sections,
                model=model.label,
                plan=plan,
                stats=stats,
                began=began,
            )


def _settings(config: EvaluateConfig, samples: int) -> dict[str, Any]:
    """The settings that affect the scores of this evaluation."""
    keys = {"seed", "size"} | ({"samples", "sampler", "features", "training"} if samples else set())
    return config.recorded().model_dump(mode="json", include=keys) | {"metrics": sorted(set(config.metrics))}


def _check(config: EvaluateConfig, card: PriorConfig, images: int, distances: bool) -> None:
    if distances and not 2 * LEAST_ROWS <= images <= MAX_COMPARED:
        raise Refused(
            f"input has {images:,} images, but the distances take {2 * LEAST_ROWS} to {MAX_COMPARED:,}. "
            "Add images, or set limit."
        )
    if distances and card.channels not in (1, 3):
        raise Refused(f"The distances take grey or RGB, but this prior has {card.channels} channels. Leave them out.")
    if "bits_per_dimension" in config.metrics and card.units != UNIT:
        raise Refused(f"bits_per_dimension is for 8-bit pictures, but this prior is for {card.units}. Leave it out.")
    if config.training and card.patches:
        raise Refused("training is set, but this prior draws patches, which no whole image is near. Leave it out.")
    if "ssim" in config.metrics and not config.size and min(card.size) < 3:
        raise Refused(f"ssim needs 3 pixels a side, but the prior's size is {list(card.size)}. Set size.")
