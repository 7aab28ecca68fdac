"""A training batch in which some rows have white noise, and the others the damage of `degradations.py`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from numpy.random import Generator
from torch import Tensor

from pipeline.diffusion.denoiser import per_row
from pipeline.diffusion.losses import ScoreMatching
from pipeline.diffusion.noise_profile import BINS, NoiseProfile
from pipeline.inverse.spectrum import natural_spectrum
from pipeline.networks.prior import PriorConfig
from pipeline.training.degradations import degrade


class DegradedBatch(NamedTuple):
    chosen: Tensor
    """(B,): which rows are degraded. The others have the profile of white noise, and nothing else here counts."""
    noisy: Tensor
    sigma: Tensor
    error_std: Tensor
    profile: NoiseProfile

    @classmethod
    def of(
        cls, x0: Tensor, sigmas: Sequence[float], card: PriorConfig, generators: Sequence[Generator]
    ) -> "DegradedBatch":
        rows, channels, *size = x0.shape
        spectra, plane = torch.ones(rows, channels, BINS, BINS), torch.ones(rows, 1, *size)
        profile = NoiseProfile(spectra, 0 * spectra, plane, 0 * plane, torch.zeros_like(x0))
        batch = cls(torch.zeros(rows, dtype=torch.bool), x0.clone(), torch.ones(rows), torch.ones(rows), profile)
        spectrum = card.data.spectrum or natural_spectrum(channels)
        for index, (sigma, generator) in enumerate(zip(sigmas, generators, strict=True)):
            if row := degrade(x0[index : index + 1], sigma, card.noise, spectrum, generator):
                batch.chosen[index], batch.noisy[index] = True, row.noisy[0]
                # A busy patch loses far more to JPEG or to a hole than predicted, and would swamp the gradient.
                actual = (row.noisy - x0[index]).square().mean().sqrt().item()
                batch.sigma[index], batch.error_std[index] = row.sigma, max(row.error_std(), actual)
                for whole, part in zip(profile, row.profile, strict=True):
                    if whole is not None and part is not None:
                        whole[index] = part[0]
        return batch

    def each(self, change: Callable[[Tensor], Tensor]) -> "DegradedBatch":
        chosen, noisy, sigma, error_std = map(change, self[:4])
        return DegradedBatch(chosen, noisy, sigma, error_std, self.profile.each(change))

    def losses(
        self,
        loss: ScoreMatching,
        network: Callable[..., Tensor],
        x0: Tensor,
        t: Tensor,
        eps: Tensor,
        label: Tensor | None,
    ) -> Tensor:
        """Each row's loss, from one pass. Rows with white noise have exactly that of score matching."""
        raws = []

        def mixed(noisy: Tensor, sigma: Tensor, label: Tensor | None = None) -> Tensor:
            noisy = torch.where(per_row(self.chosen), self.noisy, noisy)
            raws.append(network(noisy, torch.where(self.chosen, self.sigma, sigma), label, self.profile))
            return raws[0]

        white = loss(mixed, x0, t, eps, label)
        return torch.where(self.chosen, loss.of_degraded(raws[0], x0, self.noisy, self.sigma, self.error_std), white)
