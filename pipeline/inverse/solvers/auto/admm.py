"""Plug-and-play ADMM (Venkatakrishnan et al.), which fills in what a nearly exact measurement leaves out."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from pipeline.diffusion.denoiser import level, to_model_range, to_unit_range
from pipeline.inverse.plan import Annealed, StageContext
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

    def __call__(self, context: StageContext, x: Tensor) -> Tensor:
        z = x = to_model_range(x)
        dual, total, count = torch.zeros_like(x), torch.zeros_like(x), max(1, round(self.averaged * self.steps))
        for index, sigma in enumerate(self.sigmas(context)):
            z, flips = z.neg_() if index % 2 else context.noise(x), _FLIPS[index % 4]
            dual += x
            mean = context.denoiser(dual.add(z, alpha=self.added_noise * sigma).flip(flips), level(x, sigma)).flip(
                flips
            )
            dual -= mean
            covariance = spectral_covariance(context.power, sigma)
            x = gaussian_posterior_mean(context.problem, mean.sub_(dual), covariance, tolerance=self.tolerance)
            if index >= self.steps - count:
                total += x
            context.on_step(index + 1)
        return to_unit_range(total / count)
