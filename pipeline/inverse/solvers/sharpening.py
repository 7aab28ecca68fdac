"""The posterior's mean, and then detail where the measurement says little. Images are on [-1, 1].

An image's squared error is the mean's plus its squared distance from the mean. Detail needs some of that distance.
What is spent on parts that y already tells is lost, so those are held at the mean's.
"""

from torch import Tensor

from pipeline.diffusion.denoiser import Denoiser, level, to_unit_range
from pipeline.diffusion.randomness import NoiseSource
from pipeline.diffusion.samplers.base import OnProgress
from pipeline.diffusion.sde import Process
from pipeline.inverse.problem import Problem
from pipeline.inverse.solvers.conditioning import condition
from pipeline.inverse.solvers.jacobian import mean_given, spectral_covariance

_FIRST_MEAN_LEVEL, _LAST_MEAN_LEVEL = 0.8, 0.24
_FIRST_DETAIL_LEVEL, _LAST_DETAIL_LEVEL, _MOST_DETAIL_LEVELS = 0.3, 0.025, 6
_HELD_LEVEL = 0.5
"""What y tells better than a copy of the image with this much noise is held."""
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
) -> Tensor:
    """For a linear operator, from a first estimate x."""
    count = min(_MOST_DETAIL_LEVELS, 3 * steps // 5)
    coarse = sde.sigma(sde.power_grid(steps - count, _LAST_MEAN_LEVEL, _FIRST_MEAN_LEVEL)).tolist()
    fine = sde.sigma(sde.power_grid(_MOST_DETAIL_LEVELS, _LAST_DETAIL_LEVEL, _FIRST_DETAIL_LEVEL)).tolist()
    for done, sigma in enumerate(coarse, start=1):
        # Opposite noises leave nothing of themselves in the pair's mean, to first order.
        z = sigma * noise(x)
        x = (
            mean_given(denoiser, problem, x + z, sigma, power) + mean_given(denoiser, problem, x - z, sigma, power)
        ) / 2
        on_progress(done / steps)
    told, held = problem.predict(to_unit_range(x)), spectral_covariance(power, _HELD_LEVEL)
    for done, sigma in enumerate(fine[len(fine) - count :], start=len(coarse) + 1):
        noisy = x + (_EXCESS if done < steps else 1) * sigma * noise(x)
        x = condition(problem, denoiser(noisy, level(x, sigma)), spectral_covariance(power, sigma))
        x = condition(problem, x, held, y=told) if done < steps else x
        on_progress(done / steps)
    return x
