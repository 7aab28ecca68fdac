"""Conditioning for operators that are not linear."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from pipeline.diffusion.denoiser import to_model_range, to_unit_range
from pipeline.diffusion.randomness import NoiseSource
from pipeline.inverse.problem import Problem
from pipeline.inverse.solvers.conditioning import bounded_variance, gaussian_posterior_mean, measurement_noise
from pipeline.inverse.spectrum import dct, idct

_ITERATIONS = 32
"""The gradient steps of one descent."""
DARKEST = 1e-3
"""Operators are asked only about intensities from this to 1. A root or a logarithm has no gradient at 0."""


@dataclass(frozen=True)
class _LinearPart(Problem):
    whole: Problem
    rounding: Tensor | float

    def predict(self, x: Tensor) -> Tensor:
        return self.whole.derivative(self.blank() + 0.5, x)

    @cached_property
    def scale(self) -> Tensor:
        return self.whole.scale

    def variance(self, signal: Tensor) -> Tensor:
        # Shot noise follows the whole signal, with the offset that y has lost here.
        return self.whole.variance(signal + self.whole.y - self.y) + self.rounding


def linear_part(problem: Problem, power: Tensor) -> Problem:
    """Linearise an operator of constant Jacobian as J x + b, and count what that leaves out as noise."""
    grey = problem.blank() + 0.5
    offset = problem.predict(grey) - problem.derivative(grey, grey)
    part = _LinearPart(
        problem.y - offset, problem.operator, problem.noise, problem.tensors, problem.x_shape, problem, 0
    )
    # Rounding does not change an image that fits y, so it is measured on a faded and shifted copy.
    like = to_unit_range(0.9 * gaussian_posterior_mean(part, problem.blank(), power)).roll((3, 5), dims=(2, 3))
    return replace(part, rounding=problem.mean((problem.predict(like) - part.predict(like) - offset).square()))


@torch.no_grad()
def fista(
    problem: Problem,
    mean: Tensor,
    covariance: Tensor,
    start: Tensor,
    noise: NoiseSource | None,
    draw: NoiseSource | None = None,
) -> Tensor:
    """Minimise ‖y - A(x)‖² / N + ‖x - m‖² / C over images, from `start`, by FISTA (Beck and Teboulle). On [-1, 1].

    With `noise`, the misfit is averaged over x ± N(0, C). That gives a gradient even in clipped highlights.
    With `draw`, m and y are first perturbed by their own noise, as in `gaussian_posterior_mean`.
    """
    mean, covariance = to_unit_range(mean), covariance / 4
    variance = bounded_variance(problem, problem.y, covariance)
    error: Tensor | float = 0.0
    if draw is not None:
        mean, error = mean + idct(covariance.sqrt() * draw(mean)), problem.seen(measurement_noise(variance, draw))
    # The operator's norm is only an estimate, and momentum diverges if the steps are too long.
    curvature = problem.largest(1.5 * problem.operator_norm_sq / variance).clamp_min(1e-12)
    kept = curvature * covariance / (1 + curvature * covariance)

    def gradient(x: Tensor) -> Tensor:
        with torch.enable_grad():
            x = x.clamp(DARKEST, 1).requires_grad_()
            return torch.autograd.grad(((problem.misfit(x) + error).square() / (2 * variance)).sum(), x)[0]

    x = ahead = average = to_unit_range(start)
    for done in range(_ITERATIONS):
        if noise is None:
            slope = gradient(ahead)
        else:
            jitter = idct(covariance.sqrt() * noise(x))
            slope = (gradient(ahead + jitter) + gradient(ahead - jitter)) / 2
        before, x = x, (mean + idct(kept * dct(ahead - slope / curvature - mean))).clamp(0, 1)
        ahead = x + done / (done + 3) * (x - before)
        # The mean of the second half is steadier than the last.
        average = average.lerp(x, 1 / max(1, done + 1 - _ITERATIONS // 2))
    return to_model_range(average)
