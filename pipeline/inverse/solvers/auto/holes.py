"""Stages for a measurement that is the image itself, with some pixels missing."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from pipeline.inverse.plan import Nested, StageContext


@dataclass(frozen=True)
class RestoreObserved(Nested):
    """Keep the filled holes, and take the other pixels from y, through the stages if there are any.

    The holes get noise like y's for that, since the denoiser expects it everywhere.
    """

    name: ClassVar[str] = "restore_observed"
    clipped: bool

    def __call__(self, context: StageContext, x: Tensor) -> Tensor:
        problem, y, noise = context.problem, context.problem.y, context.problem.noise.as_gaussian()
        if self.stages and noise:
            noisy = noise.from_white(context.new_noise("holes")(x)).add_(x)
            y = torch.where(problem.observed, y, noisy.clamp_(0, 1) if self.clipped else noisy)
            del noisy
            y = self.execute(context, problem.as_denoising(y))
        return torch.where(problem.observed, y, x)
