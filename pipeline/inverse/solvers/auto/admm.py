"""Filling in what y leaves out, where y itself is nearly exact. It is ADMM, with the denoiser as one half."""

import torch
from torch import Tensor

from pipeline.diffusion.denoiser import Denoiser, level
from pipeline.diffusion.randomness import NoiseSource
from pipeline.diffusion.samplers.base import OnProgress
from pipeline.inverse.problem import Problem
from pipeline.inverse.solvers.auto.jacobian import spectral_covariance
from pipeline.inverse.solvers.conditioning import gaussian_posterior_mean

FIRST_LEVEL, LAST_LEVEL = 0.25, 0.05
_ADDED, _AVERAGED = 0.6, 0.4
"""The share of each level that is added as noise, and the share of the levels whose results are averaged."""
_TOLERANCE = 0.03
"""Of each inner solve. At these low levels that moves a pixel by a fraction of an 8-bit step."""
_FLIPS = ((), (2, 3), (2,), (3,))


@torch.no_grad()
def pnp_admm(
    denoiser: Denoiser,
    problem: Problem,
    x: Tensor,
    power: Tensor,
    levels: list[float],
    noise: NoiseSource,
    on_progress: OnProgress,
) -> Tensor:
    """On [-1, 1]. What the denoiser removed is handed back to it, so that detail which y confirms is not lost again."""
    removed, total, z, averaged = torch.zeros_like(x), torch.zeros_like(x), x, max(1, round(_AVERAGED * len(levels)))
    for index, sigma in enumerate(levels):
        z, flips = z.neg_() if index % 2 else noise(x), _FLIPS[index % 4]
        removed += x
        mean = denoiser(removed.add(z, alpha=_ADDED * sigma).flip(flips), level(x, sigma)).flip(flips)
        removed -= mean
        x = gaussian_posterior_mean(
            problem, mean.sub_(removed), spectral_covariance(power, sigma), tolerance=_TOLERANCE
        )
        if index >= len(levels) - averaged:
            total += x
        on_progress((index + 1) / len(levels))
    return total / averaged
