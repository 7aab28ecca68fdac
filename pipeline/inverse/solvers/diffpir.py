"""Zhu et al., Denoising Diffusion Models for Plug-and-Play Image Restoration, algorithm 1."""

import math
from dataclasses import replace
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from pipeline.diffusion.denoiser import Denoiser, level, to_unit_range
from pipeline.diffusion.randomness import NoiseSource
from pipeline.diffusion.samplers.base import OnProgress, steps_field
from pipeline.diffusion.sde import DDPM, Process
from pipeline.inverse.plan import Plan, PriorFacts
from pipeline.inverse.problem import Problem
from pipeline.inverse.solvers.base import Solver
from pipeline.inverse.solvers.conditioning import gaussian_posterior_mean
from pipeline.inverse.solvers.nonlinear import fista, linear_part
from pipeline.inverse.spectrum import Spectrum, natural_spectrum, power_like


class DiffPIR(Solver):
    """Plug-and-play restoration: denoise, take a proximal step towards y, and put back a mix of old and new noise."""

    kind: Literal["diffpir"] = "diffpir"
    steps: int = steps_field(100)
    regularisation: float = Field(
        7.0, ge=1e-3, le=1e6, description="The paper's λ: more trusts the prior, and less the measurement."
    )
    zeta: float = Field(0.5, ge=0, le=1, description="The paper's ζ: the fraction of each step's noise that is new.")

    def plans(self, problem: Problem, prior: PriorFacts, draws: bool = False) -> list[Plan]:
        """The proximal step depends on the operator's linearity, so rows that differ in it are solved apart."""
        plan = super().plans(problem, prior, draws)[0]
        return [replace(plan, settings=plan.settings | {"linearity": each}) for each in problem.linearity]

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
        x, nonlinear = problem.blank(), "nonlinear" in problem.linearity
        if not nonlinear and "constant_jacobian" in problem.linearity:
            problem = linear_part(problem, power_like(spectrum or natural_spectrum(x.shape[1]), x).clamp_max(1))
        levels = self._levels(sde)
        noisy = math.sqrt(1 + levels[0] ** 2) * noise(x)
        for done, (sigma, after) in enumerate(zip(levels, [*levels[1:], 0.0], strict=True), start=1):
            mean = denoiser(noisy, level(x, sigma)).clamp(-1, 1)
            # The paper's weight is λ N / sigma², with N on [0, 1] and sigma on [-1, 1]. Hence the 4.
            variance = x.new_full((), 4 * sigma**2 / self.regularisation)
            x = (
                fista(problem, mean, variance, mean, None)
                if nonlinear
                else gaussian_posterior_mean(problem, mean, variance)
            )
            noisy = x + after * (math.sqrt(1 - self.zeta) * (noisy - x) / sigma + math.sqrt(self.zeta) * noise(x))
            on_progress(done / self.steps)
        return to_unit_range(x)

    def _levels(self, sde: Process) -> list[float]:
        """The paper's quadratic sequence on its chain, so that λ and ζ mean the same for every process."""
        chain = DDPM()
        times = (1 - torch.linspace(0, 1, self.steps, dtype=torch.float64).sqrt()).clamp(*chain.span)
        return chain.sigma(times).clamp(*sde.sigma_span).tolist()
