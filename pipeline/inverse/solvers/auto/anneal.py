"""Spectral conditioning: add noise, denoise, and condition on y with a covariance from the images' spectrum."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from pipeline.diffusion.denoiser import level, to_model_range, to_unit_range
from pipeline.inverse.plan import Annealed, StageContext
from pipeline.inverse.solvers.conditioning import gaussian_posterior_mean
from pipeline.inverse.solvers.nonlinear import fista


def spectral_covariance(power: Tensor, sigma: float) -> Tensor:
    """The variance of each DCT coefficient of a Gaussian image, given a copy with noise of this sigma."""
    return 1 / (1 / power + 1 / sigma**2)


@dataclass(frozen=True)
class Anneal(Annealed):
    name: ClassVar[str] = "anneal"
    nonlinear: bool = False
    last_noise: float = 1.0

    def __call__(self, context: StageContext, x: Tensor) -> Tensor:
        z = x = to_model_range(x)
        for index, sigma in enumerate(self.sigmas(context)):
            # Antithetic noise takes back much of what the step before left in x.
            z = -z if index % 2 else context.noise(x)
            added = sigma * (self.last_noise if index == self.steps - 1 else 1)
            mean, covariance = (
                context.denoiser(x + added * z, level(x, sigma)),
                spectral_covariance(context.power, sigma),
            )
            if self.nonlinear:
                x = fista(context.problem, mean, covariance, x, context.coefficient_noise)
            else:
                x = gaussian_posterior_mean(context.problem, mean, covariance)
            context.on_step(index + 1)
        return to_unit_range(x)
