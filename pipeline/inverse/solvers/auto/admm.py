"""Plug-and-play ADMM (Venkatakrishnan et al.), which fills in what a nearly exact measurement leaves out."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from pipeline.diffusion.denoiser import level, to_model_range, to_unit_range
from pipeline.inverse.plan import Annealed, Run
from pipeline.inverse.solvers.auto.anneal import spectral_covariance
from pipeline.inverse.solvers.conditioning import gaussian_posterior_mean

_FLIPS = ((), (2, 3), (2,), (3,))


@dataclass(frozen=True)
class PnpAdmm(Annealed):
    """The dual variable gives the denoiser back what it removed, so that detail which y confirms is not lost."""

    name: ClassVar[str] = "pnp_admm"
    added_noise: float
    averaged: float
    tolerance: float

    def __call__(self, run: Run, x: Tensor) -> Tensor:
        z = x = to_model_range(x)
        dual, total, count = torch.zeros_like(x), torch.zeros_like(x), max(1, round(self.averaged * self.steps))
        for index, sigma in enumerate(self.sigmas(run)):
            z, flips = z.neg_() if index % 2 else run.noise(x), _FLIPS[index % 4]
            dual += x
            mean = run.denoiser(dual.add(z, alpha=self.added_noise * sigma).flip(flips), level(x, sigma)).flip(flips)
            dual -= mean
            covariance = spectral_covariance(run.power, sigma)
            x = gaussian_posterior_mean(run.problem, mean.sub_(dual), covariance, tolerance=self.tolerance)
            if index >= self.steps - count:
                total += x
            run.on_step(index + 1)
        return to_unit_range(total / count)
