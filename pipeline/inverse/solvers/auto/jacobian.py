"""Stages that condition on y with the denoiser's own covariance, which is sigma² times its Jacobian.

The spectrum's covariance C is the same for every image, and so too wide for most. One vector-Jacobian product gives
this image's own, along the guidance gradient. For a Gaussian prior with this spectrum the two agree, and the results
are exact.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from pipeline.diffusion.denoiser import Denoiser, level, to_model_range, to_unit_range
from pipeline.diffusion.randomness import NoiseSource
from pipeline.inverse.plan import Annealed, StageContext
from pipeline.inverse.problem import Problem, row_sum
from pipeline.inverse.solvers.auto.anneal import spectral_covariance
from pipeline.inverse.solvers.conditioning import bounded_variance, gaussian_posterior_mean
from pipeline.inverse.solvers.nonlinear import fista
from pipeline.inverse.spectrum import dct, idct

_TINY = 1e-12
"""Where y says nothing, a ratio of two zeros counts as 1."""


@dataclass(frozen=True)
class JacobianMean(Annealed):
    """The posterior mean. Each step averages an antithetic pair, which leaves none of its noise, to first order."""

    name: ClassVar[str] = "jacobian_mean"
    max_step: float

    def __call__(self, context: StageContext, x: Tensor) -> Tensor:
        x = to_model_range(x)
        for done, sigma in enumerate(self.sigmas(context), start=1):
            z = sigma * context.noise(x)
            first, second = (
                Denoised(context.denoiser, noisy, sigma, context.power, self.max_step).mean_given(context.problem)
                for noisy in (x + z, x - z)
            )
            x = (first + second) / 2
            context.on_step(done)
        return to_unit_range(x)


@dataclass(frozen=True)
class PosteriorDraw(Annealed):
    """A draw from the posterior: each step draws the clean image given its noisy copy and y."""

    name: ClassVar[str] = "posterior_draw"
    nonlinear: bool
    """If true, FISTA is used without the Jacobian's correction, whose C⁻¹ would amplify clamping and jitter."""
    max_step: float

    def __call__(self, context: StageContext, x: Tensor) -> Tensor:
        x = to_model_range(x)
        for done, sigma in enumerate(self.sigmas(context), start=1):
            noisy = x + sigma * context.noise(x)
            if self.nonlinear:
                mean = context.denoiser(noisy, level(x, sigma))
                x = fista(
                    context.problem, mean, spectral_covariance(context.power, sigma), x, context.noise, context.noise
                )
            else:
                x = Denoised(context.denoiser, noisy, sigma, context.power, self.max_step).draw_given(
                    context.problem, context.noise
                )
            context.on_step(done)
        return to_unit_range(x)


class Denoised:
    """A forward pass that keeps its graph for one vector-Jacobian product. Images are on [-1, 1]."""

    def __init__(self, denoiser: Denoiser, noisy: Tensor, sigma: float, power: Tensor, max_step: float) -> None:
        with torch.enable_grad():
            self._noisy = noisy.detach().requires_grad_()
            self._denoised = denoiser(self._noisy, level(noisy, sigma))
        self._sigma, self._max_step = sigma, max_step
        self._mean, self._covariance = self._denoised.detach(), spectral_covariance(power, sigma)

    def mean_given(self, problem: Problem) -> Tensor:
        """The mean of the clean image given the noisy one and y, for a linear operator."""
        return self._corrected(problem, gaussian_posterior_mean(problem, self._mean, self._covariance))[0]

    def draw_given(self, problem: Problem, noise: NoiseSource) -> Tensor:
        """A draw around `mean_given`."""
        fitted, drawn = (gaussian_posterior_mean(problem, self._mean, self._covariance, each) for each in (None, noise))
        better, variance_ratio = self._corrected(problem, fitted)
        return better + variance_ratio.clamp_max(1).sqrt() * (drawn - fitted)

    def _corrected(self, problem: Problem, fitted: Tensor) -> tuple[Tensor, Tensor]:
        """A better mean than `fitted`, which was conditioned with C, and the ratio of the denoiser's variance to C."""
        sigma, mean, covariance = self._sigma, self._mean, self._covariance
        guidance = idct(dct(fitted - mean) / covariance)
        moved = sigma**2 * torch.autograd.grad(self._denoised, self._noisy, guidance)[0]
        assumed, actual = row_sum(guidance * (fitted - mean)) + _TINY, row_sum(guidance * moved).clamp_min(0) + _TINY
        # The exact line search along `moved`, in the linear system that has the denoiser's covariance in place of C.
        variance = bounded_variance(problem, problem.predict(to_unit_range(mean)), covariance / 4)
        misfit = row_sum(problem.misfit(to_unit_range(fitted)).square() / variance).reshape(assumed.shape)
        length = ((assumed + misfit) / (actual + misfit)).clamp_max(self._max_step)
        # The correction breaks data consistency. Condition on A(fitted), since y would then count twice.
        aim = problem.predict(to_unit_range(fitted))
        return gaussian_posterior_mean(problem, mean + length * moved, covariance, y=aim), actual / assumed
