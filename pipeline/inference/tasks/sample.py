"""What a worker does with a batch of samples to draw."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from pipeline.diffusion.denoiser import Denoiser, to_unit_range
from pipeline.diffusion.guidance import Likelihood, clipped, conditioned, labelled
from pipeline.diffusion.randomness import RowNoise
from pipeline.diffusion.samplers import Sampler
from pipeline.inference.engine.batching import Draw
from pipeline.inference.engine.worker import Record, WorkerContext
from pipeline.inference.tasks.records import ResultRows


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
        card = context.prior.card
        denoiser: Denoiser = context.prior
        label = None if self.class_index is None else torch.full((len(rows),), self.class_index, device=context.device)
        if label is not None and card.classes:
            denoiser = labelled(denoiser, label, self.guidance)
        if self.likelihood is not None:
            denoiser = conditioned(denoiser, self.likelihood, label)
        like = torch.empty(len(rows), card.channels, *self.size, device=context.device)
        noise = RowNoise(self.seed, [row.id for row in rows], "sample")
        x = self.sampler.sample(
            clipped(denoiser) if self.clip else denoiser, card.sde, like, noise, context.on_progress
        )
        return to_unit_range(x).cpu().numpy()

    def __call__(self, rows: Sequence[Draw], context: WorkerContext) -> list[Record]:
        details, images = (
            {"sampler": self.sampler.model_dump(mode="json"), "seed": self.seed},
            self.images(rows, context),
        )
        return [self.results.ok(row, x, details) | {"label": self.label} for row, x in zip(rows, images, strict=True)]

    def failed(self, row: Draw, cause: str) -> Record:
        return self.results.failed(row, cause) | {"label": self.label}
