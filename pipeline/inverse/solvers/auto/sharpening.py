"""Adding detail to the posterior mean, where the measurement says little.

An image's squared error is the mean's plus its squared distance from the mean. Detail needs some of that distance.
Distance in components that y determines adds error and no detail, so those are held at the mean's.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from pipeline.diffusion.denoiser import level, to_model_range, to_unit_range
from pipeline.inverse.plan import Annealed, StageContext
from pipeline.inverse.solvers.auto.anneal import spectral_covariance
from pipeline.inverse.solvers.conditioning import gaussian_posterior_mean
from pipeline.inverse.spectrum import dct, idct


@dataclass(frozen=True)
class AddDetail(Annealed):
    name: ClassVar[str] = "add_detail"
    skipped: int
    """A short run leaves out this many of the highest sigmas, and keeps the spacing of the rest."""
    excess_noise: float
    held_sigma: float
    coarse_sigma: float
    ends_on_y: bool
    """Whether the last step denoises y itself around the holes, which keeps more of it than conditioning does."""

    def __call__(self, context: StageContext, x: Tensor) -> Tensor:
        problem, power, denoiser, noise = context.problem, context.power, context.denoiser, context.noise
        sigmas = context.prior.sde.power_levels(self.steps + self.skipped, self.last_sigma, self.first_sigma)
        y_of_mean, held = problem.predict(x), spectral_covariance(power, self.held_sigma)
        mean = x = to_model_range(x)
        for done, sigma in enumerate(sigmas[self.skipped :], start=1):
            covariance = spectral_covariance(power, sigma)
            if done < self.steps:
                x = denoiser(x + self.excess_noise * sigma * noise(x), level(x, sigma))
                x = gaussian_posterior_mean(problem, x, covariance)
                x = x + idct(dct(mean - x) * power / (power + self.coarse_sigma**2))
                x = gaussian_posterior_mean(problem, x, held, y=y_of_mean)
            elif self.ends_on_y:
                filled = x + self.excess_noise * sigma * noise(x)
                x = denoiser(torch.where(problem.observed, to_model_range(problem.y), filled), level(x, sigma))
            else:
                x = gaussian_posterior_mean(problem, denoiser(x + sigma * noise(x), level(x, sigma)), covariance)
            context.on_step(done)
        return to_unit_range(x)
