"""Spectral conditioning's own loop: add noise, denoise, condition on y. Images are on [-1, 1]."""

from collections.abc import Callable

from torch import Tensor

from pipeline.diffusion.denoiser import Denoiser, level
from pipeline.diffusion.randomness import NoiseSource
from pipeline.inverse.problem import Problem
from pipeline.inverse.solvers.auto.jacobian import spectral_covariance
from pipeline.inverse.solvers.conditioning import gaussian_posterior_mean
from pipeline.inverse.solvers.nonlinear import fista


def anneal(
    denoiser: Denoiser,
    problem: Problem,
    x: Tensor,
    power: Tensor,
    levels: list[float],
    noise: NoiseSource,
    on_level: Callable[[int], None],
    curved: bool = False,
    last_share: float = 1.0,
) -> Tensor:
    """From a first estimate x. `on_level` is told how many levels are done. The last adds a share of its noise."""
    z = x
    for index, sigma in enumerate(levels):
        # -z takes back much of what z left in x.
        z = -z if index % 2 else noise(x)
        added = sigma * (last_share if index == len(levels) - 1 else 1)
        mean, covariance = denoiser(x + added * z, level(x, sigma)), spectral_covariance(power, sigma)
        x = fista(problem, mean, covariance, x, noise) if curved else gaussian_posterior_mean(problem, mean, covariance)
        on_level(index + 1)
    return x
