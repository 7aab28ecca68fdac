"""Samplers of the reverse SDE, dx = [f x - g² s] dt + g dw."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Literal

from pydantic import Field
from torch import Tensor

from pipeline.diffusion.denoiser import Denoiser, level, mean_and_variance, per_row, score
from pipeline.diffusion.randomness import NoiseSource
from pipeline.diffusion.samplers.base import Sampler, score_at, steps_field
from pipeline.diffusion.sde import DDPM, Coefficients, Process


def euler_maruyama_step(denoiser: Denoiser, x: Tensor, now: Coefficients, dt: float, z: Tensor) -> Tensor:
    return x + (now.f * x - now.g2 * score_at(denoiser, x, now)) * dt + math.sqrt(now.g2 * abs(dt)) * z


def fixed_variance(sde: Process, times: Tensor) -> float:
    """The mix that the process asks for: 0 is the posterior's variance, and 1 is β, too large if steps are skipped."""
    if not (isinstance(sde, DDPM) and sde.variance == "large"):
        return 0.0
    return float(bool((times.diff().abs() * sde.timesteps < 1.001).all()))


def ancestral_step(noisy: Tensor, x0: Tensor, sigma: float, after: float, mix: Tensor | float, z: Tensor) -> Tensor:
    """DDPM's q(x_{t-1} | x_t, x0) (eq. 6 and 7), from level `sigma` to `after`, for x / mu."""
    kept = (after / sigma) ** 2
    small = after**2 * (1 - kept)
    large = (1 + after**2) * (sigma**2 - after**2) / (1 + sigma**2)
    mean = x0 + kept * (noisy - x0)
    return mean + math.sqrt(small) * (large / small) ** (mix / 2) * z if small else mean


def langevin_step(denoiser: Denoiser, noisy: Tensor, sigma: float, snr: float, z: Tensor) -> Tensor:
    """One corrector step at a fixed level, of size 2 (snr ‖z‖ / ‖s‖)² with each row's own norms."""
    s = score(denoiser, noisy, level(noisy, sigma))
    ratio = z.flatten(1).norm(dim=1) / s.flatten(1).norm(dim=1)
    # A step of sigma² lands on the estimate of x0. Without this bound, a row whose score is near 0 is thrown far away.
    size = per_row(2 * (snr * ratio) ** 2).clamp_max(sigma**2)
    return noisy + size * s + (2 * size).sqrt() * z


class EulerMaruyama(Sampler):
    """The reverse SDE, one Euler–Maruyama step at a time."""

    kind: Literal["euler_maruyama"] = "euler_maruyama"
    steps: int = steps_field(500)

    def trajectory(
        self, denoiser: Denoiser, sde: Process, x: Tensor, times: Tensor, noise: NoiseSource
    ) -> Iterator[Tensor]:
        for now, after in pairwise(sde.along(times)):
            x = euler_maruyama_step(denoiser, x, now, after.t - now.t, noise(x))
            yield x


def _ancestral_move(
    denoiser: Denoiser, x: Tensor, now: Coefficients, after: Coefficients, fixed: float, z: Tensor
) -> Tensor:
    """From x_t to x / mu at the next time."""
    noisy = x / now.mu
    x0, learned = mean_and_variance(denoiser, noisy, level(x, now.sigma))
    return ancestral_step(noisy, x0, now.sigma, after.sigma, fixed if learned is None else learned, z)


class Ancestral(Sampler):
    """DDPM's sampler, for any process."""

    kind: Literal["ancestral"] = "ancestral"
    steps: int = steps_field(250)

    def trajectory(
        self, denoiser: Denoiser, sde: Process, x: Tensor, times: Tensor, noise: NoiseSource
    ) -> Iterator[Tensor]:
        fixed = fixed_variance(sde, times)
        for now, after in pairwise(sde.along(times)):
            x = after.mu * _ancestral_move(denoiser, x, now, after, fixed, noise(x))
            yield x


class PredictorCorrector(Sampler):
    """An ancestral step, then a Langevin step at the new level: two passes a step."""

    kind: Literal["predictor_corrector"] = "predictor_corrector"
    steps: int = steps_field(250)
    snr: float = Field(0.16, gt=0, le=1, description="The Langevin step's signal-to-noise ratio, which sets its size.")

    def trajectory(
        self, denoiser: Denoiser, sde: Process, x: Tensor, times: Tensor, noise: NoiseSource
    ) -> Iterator[Tensor]:
        fixed = fixed_variance(sde, times)
        for now, after in pairwise(sde.along(times)):
            predicted = _ancestral_move(denoiser, x, now, after, fixed, noise(x))
            x = after.mu * langevin_step(denoiser, predicted, after.sigma, self.snr, noise(x))
            yield x
