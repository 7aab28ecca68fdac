"""The part of `evaluate` that draws samples: how far they are from real images, and how near to training images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.data.datasets.sources import ImageSource
from pipeline.errors import BadRow
from pipeline.evaluation.distances import frechet_distance, kernel_distance
from pipeline.evaluation.features import Features
from pipeline.evaluation.findings import ResultStats
from pipeline.evaluation.metrics import mean_and_interval
from pipeline.evaluation.report.render import Item, Section
from pipeline.inference.engine.batching import Draw
from pipeline.inference.engine.worker import Record, WorkerContext
from pipeline.inference.tasks.nearest import Framing, nearest, picture_of, thumbnail
from pipeline.inference.tasks.records import NOT_FINITE
from pipeline.inference.tasks.sample import SampleTask

DISTANCES = {"frechet_distance": frechet_distance, "kernel_distance": kernel_distance}
SHOWN_SAMPLES, SHOWN_PAIRS = 32, 12


@dataclass(frozen=True)
class DescribeSamplesTask:
    """What a worker does with a batch of samples to draw. Only what the metrics need comes back."""

    sampling: SampleTask
    features: Features | None

    def __call__(self, rows: Sequence[Draw], context: WorkerContext) -> list[Record]:
        images = self.sampling.images(rows, context).clip(0, 1)
        if not np.isfinite(images).all():
            raise BadRow(NOT_FINITE)
        features = self.features(images, context.device).cpu().numpy() if self.features else [None] * len(rows)
        return [
            {"id": row.id, "features": own, "thumbnail": thumbnail(image)}
            for row, image, own in zip(rows, images, features, strict=True)
        ]

    def failed(self, row: Draw, cause: str) -> Record:
        return {"id": row.id, "error": cause}


def add_distances(findings: ResultStats, names: Sequence[str], samples: list[Record], real: list[Record]) -> None:
    """Some real images stand in for the samples to give the floor, and both are compared with the others."""
    # In the order of their digests, which is random, however the dataset is sorted.
    features = np.stack([row["features"] for row in sorted(real, key=lambda row: row["digest"])])
    stand_ins, reference = np.split(features, [min(len(samples), len(real) // 2)])
    for name in names:
        for key, rows in ((name, np.stack([row["features"] for row in samples])), (f"{name}_floor", stand_ins)):
            findings.metrics[key], findings.intervals[key] = DISTANCES[name](rows, reference)
    findings.metrics |= {"sample_count": len(samples), "floor_count": len(stand_ins)}
    if len(stand_ins) < len(samples):
        findings.notes.append(
            "  The Fréchet floor is too high for so many samples: it takes twice as many real images."
        )


def add_nearest(
    findings: ResultStats,
    training: ImageSource,
    samples: list[Record],
    real: list[Record],
    framing: Framing,
    cores: int | None,
) -> Section:
    """Find each sample's nearest training image. Held-out images show how near one is by chance."""
    queries = [*samples, *sorted(real, key=lambda row: row["digest"])[: len(samples)]]
    found, failures = nearest(training, np.stack([row["thumbnail"] for row in queries]), framing, cores)
    for name, cause in failures:
        findings.fail(f"{training.root}/{name}", cause)
    for key, part in (("nearest_distance", found[: len(samples)]), ("nearest_distance_floor", found[len(samples) :])):
        findings.metrics[key], interval = mean_and_interval([each.distance for each in part])
        findings.intervals |= {key: interval} if interval else {}
    findings.metrics["sample_count"] = len(samples)
    pairs = list(zip(samples, found, strict=False))
    findings.tables["nearest"] = [
        {"sample": row["id"], "training": each.id, "distance": each.distance} for row, each in pairs
    ]
    items = [
        Item(
            f"sample {row['id']}",
            {
                "Sample": row["thumbnail"] / 255,
                "Training image": picture_of(training.root, each, framing),
            },
            {"distance": f"{each.distance:.3g}", "from": each.id},
        )
        for row, each in sorted(pairs, key=lambda pair: pair[1].distance)[:SHOWN_PAIRS]
    ]
    return Section(
        "Nearest to a training image", "By RMS difference. A copy shows that the prior has memorised.", items
    )


def sample_section(samples: list[Record]) -> Section:
    items = [Item(str(row["id"]), {"Sample": row["thumbnail"] / 255}, {}) for row in samples[:SHOWN_SAMPLES]]
    return Section("Samples", f"The first {len(items):,} of {len(samples):,}.", items)
