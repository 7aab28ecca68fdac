"""The clean image given a noisy copy and y, with the denoiser's own covariance. All is on [-1, 1].

The spectrum's covariance C is the same for every image, and so too wide for most. The denoiser knows this one's, which
is sigma² times its Jacobian. One pass back gives that in the direction in which y pulls. For a Gaussian prior with this
spectrum the two agree, and the results are exact.
"""

import torch
from torch import Tensor

from pipeline.diffusion.denoiser import Denoiser, level, to_unit_range
from pipeline.diffusion.randomness import NoiseSource
from pipeline.inverse.problem import Problem, row_sum
from pipeline.inverse.solvers.conditioning import bounded_variance, gaussian_posterior_mean
from pipeline.inverse.spectrum import dct, idct

_LONGEST_STEP = 2.0
_TINY = 1e-12
"""Where y says nothing, a ratio of two zeros counts as 1."""


def spectral_covariance(power: Tensor, sigma: float) -> Tensor:
    return 1 / (1 / power + 1 / sigma**2)


class _Pass:
    """A forward pass that keeps its graph for one vector-Jacobian product."""

    def __init__(self, denoiser: Denoiser, noisy: Tensor, sigma: float, power: Tensor) -> None:
        with torch.enable_grad():
            self._noisy = noisy.detach().requires_grad_()
            self._denoised = denoiser(self._noisy, level(noisy, sigma))
        self._sigma, self.mean, self.covariance = sigma, self._denoised.detach(), spectral_covariance(power, sigma)

    def corrected(self, problem: Problem, fitted: Tensor) -> tuple[Tensor, Tensor]:
        """The better mean for `fitted`, which was conditioned with C, and the denoiser's variance as a share of C."""
        sigma, pull = self._sigma, idct(dct(fitted - self.mean) / self.covariance)
        moved = sigma**2 * torch.autograd.grad(self._denoised, self._noisy, pull)[0]
        assumed, actual = row_sum(pull * (fitted - self.mean)) + _TINY, row_sum(pull * moved).clamp_min(0) + _TINY
        # The exact line search along `moved`, in the linear system that has the denoiser's covariance in place of C.
        variance = bounded_variance(problem, problem.predict(to_unit_range(self.mean)), self.covariance / 4)
        misfit = row_sum(problem.misfit(to_unit_range(fitted)).square() / variance).reshape(assumed.shape)
        length = ((assumed + misfit) / (actual + misfit)).clamp_max(_LONGEST_STEP)
        # The correction leaves the fit. Conditioning on y again would count it twice, so the aim is the first fit.
        better = gaussian_posterior_mean(
            problem, self.mean + length * moved, self.covariance, y=problem.predict(to_unit_range(fitted))
        )
        return better, actual / assumed


@torch.no_grad()
def mean_given(denoiser: Denoiser, problem: Problem, noisy: Tensor, sigma: float, power: Tensor) -> Tensor:
    """The posterior mean of the clean image, given `noisy` and y, for a linear operator."""
    one = _Pass(denoiser, noisy, sigma, power)
    return one.corrected(problem, gaussian_posterior_mean(problem, one.mean, one.covariance))[0]


@torch.no_grad()
def draw_given(
    denoiser: Denoiser, problem: Problem, noisy: Tensor, sigma: float, power: Tensor, noise: NoiseSource
) -> Tensor:
    """For a linear operator. A descent's fit is clamped and jittered, and C⁻¹ would blow that up."""
    one = _Pass(denoiser, noisy, sigma, power)
    fitted, drawn = (
        gaussian_posterior_mean(problem, one.mean, one.covariance),
        gaussian_posterior_mean(problem, one.mean, one.covariance, noise),
    )
    better, share = one.corrected(problem, fitted)
    return better + share.clamp_max(1).sqrt() * (drawn - fitted)
