"""What a worker does with a batch of samples to draw."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.diffusion.guidance import Likelihood
from pipeline.diffusion.samplers import Sampler
from pipeline.inference.engine.batching import Draw
from pipeline.inference.engine.worker import Record, WorkerContext
from pipeline.inference.tasks.records import ResultRows
from pipeline.networks.sampling import Drawing


@dataclass(frozen=True)
class SampleTask:
    sampler: Sampler
    size: tuple[int, int]
    label: str | None
    class_index: int | None
    guidance: float
    likelihood: Likelihood | None
    clip: bool
    seed: int
    results: ResultRows

    def images(self, rows: Sequence[Draw], context: WorkerContext) -> np.ndarray:
        drawing = Drawing(
            self.sampler, self.size, self.class_index, self.guidance, self.seed, self.likelihood, self.clip
        )
        return drawing(context.prior, [row.id for row in rows], context.device, context.on_progress).cpu().numpy()

    def __call__(self, rows: Sequence[Draw], context: WorkerContext) -> list[Record]:
        details, images = (
            {"sampler": self.sampler.model_dump(mode="json"), "seed": self.seed},
            self.images(rows, context),
        )
        units = context.prior.card.units
        return [
            self.results.ok(row, x, details, units) | {"label": self.label}
            for row, x in zip(rows, units.from_unit(images), strict=True)
        ]

    def failed(self, row: Draw, cause: str) -> Record:
        return self.results.failed(row, cause) | {"label": self.label}
