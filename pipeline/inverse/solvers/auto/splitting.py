"""Half-quadratic splitting (Zhang et al., 2021) with momentum, for CT, MRI and whatever has a plain reconstruction.

Much of the image is not measured there, and only the prior fills it in, a little at each step. Momentum speeds that up.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

from torch import Tensor

from pipeline.diffusion.denoiser import level, to_model_range, to_unit_range
from pipeline.inverse.plan import Annealed, Stage, StageContext
from pipeline.inverse.solvers.conditioning import measurement_noise, towards_posterior_mean

_FLIPS = ((), (2, 3), (2,), (3,))


@dataclass(frozen=True)
class PlainStart(Stage):
    """The operator's own plain reconstruction."""

    name: ClassVar[str] = "plain_start"

    def __call__(self, context: StageContext, x: Tensor) -> Tensor:
        return context.problem.plain_reconstruction()


@dataclass(frozen=True)
class Splitting(Annealed):
    name: ClassVar[str] = "splitting"
    momentum: float
    added_noise: float
    """The fraction of each sigma that is added as noise."""
    inner_steps: int
    flips: bool
    """Whether the denoiser sees the image flipped in turn, which averages out its own errors."""
    draws: bool
    """Whether y is perturbed by its noise, and the added noise is new at each step and so not taken back."""

    def __call__(self, context: StageContext, x: Tensor) -> Tensor:
        problem, before = context.problem, None
        if self.draws:
            variance = problem.variance(problem.predict(x))
            problem = replace(problem, y=problem.y + measurement_noise(variance, context.noise))
        z = x = to_model_range(x)
        for index, sigma in enumerate(self.sigmas(context)):
            z = -z if index % 2 and not self.draws else context.noise(x)
            flips = _FLIPS[index % 4] if self.flips else ()
            denoised = context.denoiser((x + self.added_noise * sigma * z).flip(flips), level(x, sigma)).flip(flips)
            mean = denoised if before is None else denoised + self.momentum * (denoised - before)
            x, before = towards_posterior_mean(problem, mean, sigma**2, self.inner_steps), denoised
            context.on_step(index + 1)
        return to_unit_range(x)
