"""Chung et al., Diffusion Posterior Sampling for General Noisy Inverse Problems."""

import math
from itertools import pairwise
from typing import Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from pipeline.diffusion.denoiser import Denoiser, level, mean_and_variance, to_unit_range
from pipeline.diffusion.randomness import NoiseSource
from pipeline.diffusion.samplers.base import OnProgress, steps_field
from pipeline.diffusion.samplers.stochastic import ancestral_step, fixed_variance
from pipeline.diffusion.sde import Process
from pipeline.inverse.plan import Details
from pipeline.inverse.problem import Problem, row_norm, row_sum
from pipeline.inverse.solvers.base import Solver
from pipeline.inverse.spectrum import Spectrum

KAPPA = 16.0
"""With no step size given, x̂0 is taken to be off by a variance of sigma² / KAPPA."""


def negative_log_likelihood(problem: Problem, x0: Tensor, uncertainty: Tensor | float, least: float = 0.0) -> Tensor:
    """Each row's -log p(y | x), if the image is x0 give or take the variance `uncertainty`, both on [-1, 1].

    A value's variance is that of its noise plus uncertainty |A|², and no less than least |A|².
    """
    variance = (4 * problem.variance(problem.y) + uncertainty * problem.operator_norm_sq).maximum(
        least * problem.operator_norm_sq
    )
    return row_sum((2 * problem.misfit(to_unit_range(x0))).square() / (2 * variance))


class DPS(Solver):
    """Diffusion posterior sampling: ancestral steps, each pulled towards y by a gradient through the network."""

    kind: Literal["dps"] = "dps"
    steps: int = steps_field(1000)
    step_size: float | None = Field(
        None,
        ge=0,
        description="The scale of the paper's code, such as 0.3. By default each step follows from the noise levels.",
    )
    zeta: Literal["normalised", "constant"] = Field(
        "normalised", description="ζ is step_size over twice the misfit's norm, or step_size itself."
    )
    clip: bool = Field(True, description="Clamp each estimate of the clean image to the range of intensities.")

    @model_validator(mode="after")
    def _constant_is_given(self) -> Self:
        if self.zeta == "constant" and self.step_size is None:
            raise ValueError("zeta=constant needs a step_size. Give one, or leave zeta out")
        return self

    def settings_used(self) -> Details:
        untuned: Details = {"zeta": "from_noise_levels", "kappa": KAPPA}
        return super().settings_used() | (untuned if self.step_size is None else {})

    @torch.no_grad()
    def restore(
        self,
        denoiser: Denoiser,
        sde: Process,
        problem: Problem,
        noise: NoiseSource = torch.randn_like,
        on_progress: OnProgress = lambda fraction: None,
        spectrum: Spectrum | None = None,
    ) -> Tensor:
        times = sde.grid(self.steps)
        path, fixed = sde.along(times), fixed_variance(sde, times)
        noisy = sde.start_std * noise(problem.blank()) / path[0].mu
        for done, (now, after) in enumerate(pairwise(path), start=1):
            with torch.enable_grad():
                x0, learned = self._estimate(denoiser, noisy.requires_grad_(), now.sigma)
                (guidance,) = torch.autograd.grad(self._potential(problem, x0, now.sigma, after.sigma).sum(), noisy)
            mix = fixed if learned is None else learned
            noisy = ancestral_step(noisy, x0, now.sigma, after.sigma, mix, noise(noisy)) - guidance
            on_progress(done / self.steps)
        return to_unit_range(self._estimate(denoiser, noisy, path[-1].sigma)[0])

    def _estimate(self, denoiser: Denoiser, noisy: Tensor, sigma: float) -> tuple[Tensor, Tensor | None]:
        x0, learned = mean_and_variance(denoiser, noisy, level(noisy, sigma))
        return x0.clamp(-1, 1) if self.clip else x0, learned

    def _potential(self, problem: Problem, x0: Tensor, sigma: float, after: float) -> Tensor:
        """For each row, the function whose gradient in x / mu is taken off the ancestral step."""
        if self.step_size is None:
            # A score added to the prior's moves the step's mean by `fall` times itself. With a variance of at
            # least fall |A|², a long step goes no further than to the fit.
            fall = sigma**2 - after**2
            return fall * negative_log_likelihood(problem, x0, sigma**2 / KAPPA, least=fall)
        # The paper's weights are 1 / (2 variance). With a mean of 1, a step size means the same for every noise.
        weights = 1 / problem.variance(problem.y)
        weights = weights / problem.mean(weights).clamp_min(1e-30)
        misfit = weights.sqrt() * 2 * problem.misfit(to_unit_range(x0))
        distance = row_norm(misfit) if self.zeta == "normalised" else row_sum(misfit.square())
        # The gradient is taken in x / √(1 + sigma²), and the step in x / √(1 + after²).
        return self.step_size * math.sqrt((1 + sigma**2) * (1 + after**2)) * distance
