"""What a worker does with a batch of held-out images, and how their scores add up."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from pipeline.diffusion.likelihood import bits_per_dimension
from pipeline.diffusion.randomness import RowNoise, row_generator
from pipeline.errors import BadRow
from pipeline.evaluation.comparison import denoising_error
from pipeline.evaluation.denoising import as_trained, denoising_errors
from pipeline.evaluation.features import Features
from pipeline.evaluation.findings import ResultStats
from pipeline.evaluation.metrics import mean_and_interval, psnr, ssim
from pipeline.evaluation.report.render import Group
from pipeline.inference.engine.batching import EncodedImage
from pipeline.inference.engine.worker import Record, WorkerContext
from pipeline.inference.tasks.nearest import thumbnail
from pipeline.inverse.assembly import collate
from pipeline.inverse.noise import Gaussian
from pipeline.inverse.operators import Blur, Downsample, RandomMask
from pipeline.inverse.problem import Problem
from pipeline.inverse.solve import solve
from pipeline.inverse.solvers import Auto
from pipeline.networks.prior import Prior
from pipeline.units import LEAST_FILLED, UNIT

MetricName = Literal["denoising_error", "bits_per_dimension", "psnr", "ssim", "frechet_distance", "kernel_distance"]
TASKS = {"downsampling": Downsample(), "blur": Blur(sigma=1.5, size=9), "missing pixels": RandomMask()}
TASK_NOISE = Gaussian(sigma=0.05)


def _restored(prior: Prior, images: Tensor, keys: Sequence[str], seed: int) -> list[np.ndarray]:
    """Degrade the images in each way that `TASKS` names, and return their restorations."""
    results = []
    for name, operator in TASKS.items():
        problems, shape, stored = [], tuple(images.shape[1:]), operator.stored()
        for image, key in zip(images.cpu(), keys, strict=True):
            generator = row_generator(seed, key, name)
            tensors = {column: each[None] for column, each in operator.draw(shape, {}, generator).items()}
            y = TASK_NOISE.corrupt(stored(image[None], tensors), generator)
            problems.append(Problem(y, stored, TASK_NOISE, tensors, shape))
        # Every prior is scored by the same method, whatever its size.
        solution = solve(prior, collate(problems, images.device), Auto(sharpen=False), seed=seed, ids=keys)
        results.append(solution.x.cpu().numpy())
    return results


@dataclass(frozen=True)
class ScoreTask:
    metrics: tuple[MetricName, ...]
    seed: int
    size: tuple[int, int] | None = None
    """The size to score at, if it is not the prior's own."""
    features: Features | None = None
    thumbnails: bool = False

    @torch.no_grad()
    def __call__(self, rows: Sequence[EncodedImage], context: WorkerContext) -> list[Record]:
        prior = context.prior
        card = prior.card.model_copy(update={"size": self.size}) if self.size else prior.card
        truths = np.stack([as_trained(row.content, card) for row in rows])
        images = torch.from_numpy(truths).to(context.device)
        # By content, so that an image keeps its noise wherever it is stored.
        keys, scores = [row.digest for row in rows], {}
        if "denoising_error" in self.metrics:
            scores["denoising_error"] = denoising_errors(prior, images, keys, self.seed)
        if asked := {name: measure for name, measure in (("psnr", psnr), ("ssim", ssim)) if name in self.metrics}:
            tasks = _restored(prior, images, keys, self.seed)
            for name, measure in asked.items():
                scores[name] = torch.tensor([list(map(measure, task, truths)) for task in tasks], dtype=torch.float64).T
        if self.features:
            scores["features"] = self.features(truths, context.device)
        if "bits_per_dimension" in self.metrics:
            noise = RowNoise(self.seed, keys, "bits_per_dimension")
            scores["bits_per_dimension"] = bits_per_dimension(prior, prior.card.sde, images, noise)
        if not all(each.isfinite().all() for each in scores.values()):
            raise BadRow("its score is not finite. Check the model's weights.")
        arrays = {name: each.cpu().numpy() if name == "features" else each.tolist() for name, each in scores.items()}
        if card.units != UNIT:
            arrays["span"] = [(float(each.min()), float(each.max())) for each in truths]
        if self.thumbnails:
            arrays["thumbnail"] = [thumbnail(each) for each in truths]
        return [
            {"id": row.id, "digest": row.digest, **{name: each[index] for name, each in arrays.items()}}
            for index, row in enumerate(rows)
        ]

    def failed(self, row: EncodedImage, cause: str) -> Record:
        return {"id": row.id, "error": cause}

    def findings(self, rows: Sequence[Record]) -> ResultStats:
        findings, good = ResultStats(), []
        for row in sorted(rows, key=lambda row: (row["id"], row.get("digest", ""))):
            findings.fail(row["id"], row["error"]) if "error" in row else good.append(row)
        findings.ok = len(good)
        spans = [row["span"] for row in good if "span" in row]
        if spans and (filled := np.ptp(spans)) < LEAST_FILLED:
            findings.notes.append(f"  The images fill only {filled:.1%} of the prior's range. Check their units.")
        by_task: dict[str, np.ndarray] = {}
        for name in (name for name in self.metrics if good and name in good[0]):
            values = np.array([row[name] for row in good])
            if name in ("psnr", "ssim"):
                by_task[name], values = values.mean(axis=0), values.mean(axis=1)
            if name == "denoising_error":
                value, parts = denoising_error(values)
                logs = mean_and_interval(parts)[1]
                interval = logs and (value * float(np.exp(logs[0])), value * float(np.exp(logs[1])))
            else:
                value, interval = mean_and_interval(values)
            findings.metrics[name] = value
            findings.intervals |= {name: interval} if interval else {}
        for index, task in enumerate(TASKS if by_task else ()):
            findings.groups.append(Group(task, len(good), {name: float(each[index]) for name, each in by_task.items()}))
        return findings
