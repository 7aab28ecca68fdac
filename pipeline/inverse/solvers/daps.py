"""Zhang et al., Improving Diffusion Inverse Problem Solving with Decoupled Noise Annealing, algorithm 1."""

from itertools import pairwise
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from pipeline.diffusion.denoiser import Denoiser, per_row, to_unit_range
from pipeline.diffusion.randomness import NoiseSource
from pipeline.diffusion.samplers.base import OnProgress, steps_field
from pipeline.diffusion.samplers.flow import slope
from pipeline.diffusion.sde import Process
from pipeline.inverse.problem import Problem
from pipeline.inverse.solvers.base import Solver
from pipeline.inverse.solvers.nonlinear import DARKEST
from pipeline.inverse.spectrum import Spectrum

_FIRST_LEVEL, _LAST_LEVEL, _LAST_ODE_LEVEL = 100.0, 0.1, 0.01
_LAST_RATE = 0.01
"""The paper's δ: Langevin steps shrink linearly to this fraction of their first size."""
_TAU = 0.2
"""The likelihood's standard deviation over the noise's. The paper weighs its noise of 0.05 as if it were 0.01."""


class DAPS(Solver):
    """Decoupled annealing: solve the ODE to a clean image, draw near it and y by Langevin steps, and add less noise."""

    kind: Literal["daps"] = "daps"
    steps: int = steps_field(200)
    ode_steps: int = Field(5, ge=1, le=1000, description="Passes of the network at each level.")
    langevin_steps: int = Field(100, ge=1, le=10_000, description="Gradients of the operator at each level.")
    step_size: float = Field(1e-4, gt=0, le=1, description="The paper's η: the size of the first Langevin steps.")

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
        x = problem.blank()
        variance = _TAU**2 * problem.variance(problem.y)
        # The misfit's largest curvature in x, on [-1, 1].
        curvature = problem.largest(problem.operator_norm_sq / (4 * variance))
        nonlinear = per_row(x.new_tensor([each == "nonlinear" for each in problem.linearity], dtype=torch.bool))

        def misfit_gradient(x: Tensor) -> Tensor:
            with torch.enable_grad():
                image = to_unit_range(x)
                image = torch.where(nonlinear, image.clamp(DARKEST, 1), image).requires_grad_()
                return torch.autograd.grad((problem.misfit(image).square() / (2 * variance)).sum(), image)[0] / 2

        levels = sde.power_levels(self.steps, _LAST_LEVEL, _FIRST_LEVEL)
        for done, sigma in enumerate(levels):
            x = mean = self._flow(denoiser, sde, x + sigma * noise(x), sigma)
            # A step longer than the inverse of the curvature overshoots, and one twice as long diverges.
            longest = (1 / (curvature + 1 / sigma**2)).clamp_max(self.step_size)
            rate = longest * (1 - (1 - _LAST_RATE) * done / self.steps)
            for _ in range(self.langevin_steps):
                x = x - rate * (misfit_gradient(x) + (x - mean) / sigma**2) + (2 * rate).sqrt() * noise(x)
            on_progress((done + 1) / self.steps)
        return to_unit_range(x)

    def _flow(self, denoiser: Denoiser, sde: Process, noisy: Tensor, sigma: float) -> Tensor:
        """Euler steps of the probability-flow ODE. The last goes to the clean image."""
        for now, after in pairwise([*sde.power_levels(self.ode_steps, _LAST_ODE_LEVEL, sigma), 0]):
            noisy = noisy + (after - now) * slope(denoiser, noisy, now)
        return noisy
