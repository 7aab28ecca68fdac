"""The posterior's mean, and then detail where the measurement says little. Images are on [-1, 1].

An image's squared error is the mean's plus its squared distance from the mean. Detail needs some of that distance.
What is spent on parts that y already tells is lost, so those are held at the mean's.
"""

import torch
from torch import Tensor

from pipeline.diffusion.denoiser import Denoiser, level, to_model_range, to_unit_range
from pipeline.diffusion.randomness import NoiseSource
from pipeline.diffusion.samplers.base import OnProgress
from pipeline.diffusion.sde import Process
from pipeline.inverse.noise import Gaussian
from pipeline.inverse.operators import Mask
from pipeline.inverse.problem import Problem
from pipeline.inverse.solvers.auto.anneal import anneal
from pipeline.inverse.solvers.auto.denoising import white_level
from pipeline.inverse.solvers.auto.jacobian import mean_given, spectral_covariance
from pipeline.inverse.solvers.conditioning import gaussian_posterior_mean
from pipeline.inverse.spectrum import dct, idct

_FIRST_MEAN_LEVEL, _LAST_MEAN_LEVEL = 0.8, 0.24
_FIRST_DETAIL_LEVEL, _LAST_DETAIL_LEVEL, _MOST_DETAIL_LEVELS = 0.3, 0.025, 6
_LAST_FAINT_MEAN_LEVEL, _FIRST_FAINT_LEVEL, _LAST_FAINT_LEVEL = 0.1, 0.12, 0.012
_HELD_LEVEL = 0.5
"""Components that y determines better than a copy of the image with this sigma would stay at the posterior mean."""
_COARSE_LEVEL = 1.0
"""So are shapes that stand out from this much noise. In a wide hole they would wander, which adds no detail."""
_EXCESS = 1.15
"""The image gets this much more noise than the denoiser is told of. It makes edges and texture of the excess."""


def sharpened(
    denoiser: Denoiser,
    sde: Process,
    problem: Problem,
    x: Tensor,
    power: Tensor,
    steps: int,
    noise: NoiseSource,
    on_progress: OnProgress,
    faint: bool,
) -> Tensor:
    """For a linear operator, from a first estimate x. With `faint` noise y's detail is real, and none is added."""
    count = min(_MOST_DETAIL_LEVELS, 3 * steps // 5)
    levels = sde.power_levels(steps - count, _LAST_FAINT_MEAN_LEVEL if faint else _LAST_MEAN_LEVEL, _FIRST_MEAN_LEVEL)
    for done, sigma in enumerate(levels, start=1):
        # Opposite noises leave nothing of themselves in the pair's mean, to first order.
        z = sigma * noise(x)
        x = (
            mean_given(denoiser, problem, x + z, sigma, power) + mean_given(denoiser, problem, x - z, sigma, power)
        ) / 2
        on_progress(done / steps)
    if faint:

        def on_level(done: int) -> None:
            on_progress((steps - count + done) / steps)

        levels = sde.power_levels(count, _LAST_FAINT_LEVEL, _FIRST_FAINT_LEVEL)
        # So low a level lets much of its noise through, and none follows the last to take it back.
        return anneal(denoiser, problem, x, power, levels, noise, on_level, last_share=0.5)
    own = _own_level(problem, sde)
    lowest = own or _LAST_DETAIL_LEVEL
    levels = sde.power_levels(_MOST_DETAIL_LEVELS, lowest, max(_FIRST_DETAIL_LEVEL, 2 * lowest))
    mean, told, held = x, problem.predict(to_unit_range(x)), spectral_covariance(power, _HELD_LEVEL)
    for done, sigma in enumerate(levels[len(levels) - count :], start=steps - count + 1):
        if done < steps:
            x = denoiser(x + _EXCESS * sigma * noise(x), level(x, sigma))
            x = gaussian_posterior_mean(problem, x, spectral_covariance(power, sigma))
            x = x + idct(dct(mean - x) * power / (power + _COARSE_LEVEL**2))
            x = gaussian_posterior_mean(problem, x, held, y=told)
        elif own:
            # The denoiser keeps more of y than conditioning does.
            noisy = torch.where(problem.observed, to_model_range(problem.y), x + _EXCESS * sigma * noise(x))
            x = denoiser(noisy, level(x, sigma))
        else:
            x = gaussian_posterior_mean(
                problem, denoiser(x + sigma * noise(x), level(x, sigma)), spectral_covariance(power, sigma)
            )
        on_progress(done / steps)
    return x


def _own_level(problem: Problem, sde: Process) -> float | None:
    """The level of y's noise, if y is a part of what the denoiser takes at a level that detail may end on."""
    if not (type(problem.operator) is Mask and type(problem.noise) is Gaussian):
        return None
    own, (lowest, highest) = white_level(problem.noise), sde.sigma_span
    known = lowest <= own <= min(highest / 2, _FIRST_MEAN_LEVEL)
    return own if known and problem.y.shape[1:] == problem.x_shape else None
