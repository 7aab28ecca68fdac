"""Denoising score matching: a weight on ‖s + eps / gamma‖², for any process and any prediction."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from pipeline.diffusion.denoiser import Denoiser, per_row
from pipeline.diffusion.prediction import Prediction, c_skip_c_out
from pipeline.diffusion.sde import Process

Weighting = Literal["unweighted", "gamma_squared", "likelihood", "edm"]


@dataclass(frozen=True)
class ScoreMatching:
    sde: Process
    weighting: Weighting = "gamma_squared"
    prediction: Prediction = "edm"
    data_std: float = 0.5

    def weight(self, t: Tensor) -> Tensor:
        """The weight on the squared error of the score."""
        match self.weighting:
            case "unweighted":
                return torch.ones_like(t)
            case "gamma_squared":
                return self.sde.gamma(t) ** 2
            case "likelihood":
                return self.sde.g2(t)
            case "edm":
                # (sigma² + d²) / (sigma d)² on the denoiser's error, which is gamma sigma times the score's.
                return self.sde.gamma(t) ** 2 * (1 + (self.sde.sigma(t) / self.data_std) ** 2)

    def __call__(self, network: Denoiser, x0: Tensor, t: Tensor, eps: Tensor, label: Tensor | None = None) -> Tensor:
        """Each row's loss, averaged over its pixels. `network` is called like a denoiser, and returns its raw output.

        `t` is float64 on the CPU. The error is taken on the raw output: near t = 0, D - x0 would cancel in float32.
        """
        sigma, target, weight = self._regression(x0, t, eps)
        raw = network(x0 + per_row(sigma) * eps, sigma, label)
        return weight * (raw.to(x0.dtype) - target).square().mean(dim=(1, 2, 3))

    def of_degraded(self, raw: Tensor, x0: Tensor, noisy: Tensor, sigma: Tensor, error_std: Tensor) -> Tensor:
        """Each row's loss where the damage is not white noise.

        The squared error has EDM's weight for a σ of `error_std`, so that all kinds of damage count about alike.
        """
        skip, out = c_skip_c_out(self.prediction, per_row(sigma), self.data_std)
        error = skip * noisy + out * raw.to(x0.dtype) - x0
        return error.square().mean(dim=(1, 2, 3)) * (error_std**-2 + self.data_std**-2)

    def untrained(self, x0: Tensor, t: Tensor, eps: Tensor) -> Tensor:
        """Each row's loss for a network whose output is zero. A target of less than unit variance counts as that."""
        _, target, weight = self._regression(x0, t, eps)
        return weight * target.square().mean(dim=(1, 2, 3)).clamp_min(1)

    def _regression(self, x0: Tensor, t: Tensor, eps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's noise level, the target of the network's raw output, and the weight on its squared error."""
        sigma = self.sde.sigma(t)
        skip, out = c_skip_c_out(self.prediction, sigma, self.data_std)
        weight = self.weight(t) * (out / (sigma * self.sde.gamma(t))) ** 2
        columns = torch.stack([sigma, (1 - skip) / out, -skip * sigma / out, weight]).to(x0.dtype)
        sigma, of_x0, of_eps, weight = columns.to(x0.device, non_blocking=True)
        return sigma, per_row(of_x0) * x0 + per_row(of_eps) * eps, weight
