"""Samplers of the probability-flow ODE, dx = [f x - ½ g² s] dt.

For x / mu against sigma, it is the same for every process, and its paths are nearly straight (EDM, section 3).
Stepping there is what lets a few dozen steps do.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Literal

from pydantic import Field
from torch import Tensor

from pipeline.diffusion.denoiser import Denoiser, level
from pipeline.diffusion.randomness import NoiseSource
from pipeline.diffusion.samplers.base import Sampler, steps_field
from pipeline.diffusion.sde import Process


def slope(denoiser: Denoiser, noisy: Tensor, sigma: float) -> Tensor:
    """d(x / mu) / d sigma: -½ g² s with g² = 2 sigma."""
    return (noisy - denoiser(noisy, level(noisy, sigma))) / sigma


class PowerSpaced(Sampler):
    """Levels spaced as in EDM, whatever the process."""

    def times(self, sde: Process) -> Tensor:
        return sde.power_grid(self.steps)


class Euler(PowerSpaced):
    """The probability-flow ODE at first order."""

    kind: Literal["euler"] = "euler"
    steps: int = steps_field(100)

    def trajectory(
        self, denoiser: Denoiser, sde: Process, x: Tensor, times: Tensor, noise: NoiseSource
    ) -> Iterator[Tensor]:
        for now, after in pairwise(sde.along(times)):
            noisy = x / now.mu
            x = after.mu * (noisy + (after.sigma - now.sigma) * slope(denoiser, noisy, now.sigma))
            yield x


class Heun(PowerSpaced):
    """The probability-flow ODE at second order, for two passes a step (EDM, algorithm 1)."""

    kind: Literal["heun"] = "heun"
    steps: int = steps_field(18)

    def trajectory(
        self, denoiser: Denoiser, sde: Process, x: Tensor, times: Tensor, noise: NoiseSource
    ) -> Iterator[Tensor]:
        for now, after in pairwise(sde.along(times)):
            noisy, step = x / now.mu, after.sigma - now.sigma
            first = slope(denoiser, noisy, now.sigma)
            second = slope(denoiser, noisy + step * first, after.sigma)
            x = after.mu * (noisy + step * (first + second) / 2)
            yield x


class DDIM(Sampler):
    """Denoising diffusion implicit models (Song, Meng and Ermon, eq. 12 and 16), on the process's own grid."""

    kind: Literal["ddim"] = "ddim"
    steps: int = steps_field(50)
    eta: float = Field(0.0, ge=0, le=1, description="Fresh noise in each step: 0 is none, and 1 is ancestral sampling.")

    def trajectory(
        self, denoiser: Denoiser, sde: Process, x: Tensor, times: Tensor, noise: NoiseSource
    ) -> Iterator[Tensor]:
        for now, after in pairwise(sde.along(times)):
            noisy = x / now.mu
            x0 = denoiser(noisy, level(x, now.sigma))
            fresh = self.eta**2 * (1 - (after.sigma / now.sigma) ** 2)
            noisy = x0 + after.sigma * math.sqrt(1 - fresh) * (noisy - x0) / now.sigma
            if self.eta:
                noisy = noisy + after.sigma * math.sqrt(fresh) * noise(x)
            x = after.mu * noisy
            yield x


class DPMSolver(PowerSpaced):
    """DPM-Solver++(2M) (Lu et al.): second order for one pass a step, by extrapolating x0 in ln sigma."""

    kind: Literal["dpm_solver"] = "dpm_solver"
    steps: int = steps_field(25)

    def trajectory(
        self, denoiser: Denoiser, sde: Process, x: Tensor, times: Tensor, noise: NoiseSource
    ) -> Iterator[Tensor]:
        earlier: tuple[Tensor, float] | None = None
        for now, after in pairwise(sde.along(times)):
            noisy, step = x / now.mu, math.log(now.sigma / after.sigma)
            target = x0 = denoiser(noisy, level(x, now.sigma))
            if earlier is not None:
                earlier_x0, earlier_step = earlier
                target = x0 + (x0 - earlier_x0) * step / (2 * earlier_step)
            earlier = x0, step
            x = after.mu * (target + after.sigma / now.sigma * (noisy - target))
            yield x
