"""A first image for phase retrieval, by Luke's relaxed averaged alternating reflections (RAAR).

A descent stops at the nearest false minimum. Reflections leave most of those, and need no network.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from pipeline.inverse.plan import Stage, StageContext
from pipeline.inverse.problem import row_sum

_DECIMALS = 3
"""Reflections are chaotic, and an FFT's last digits depend on the batch and the machine. So those are rounded away."""


@dataclass(frozen=True)
class Raar(Stage):
    """The best fit from several random starts. It is grey, since separate channels could differ by a half turn."""

    name: ClassVar[str] = "raar"
    starts: int
    reflections: int
    projections: int
    relaxation: float

    def __call__(self, context: StageContext, x: Tensor) -> Tensor:
        problem = context.problem
        (_, height, width), size = problem.x_shape, problem.y.shape[2:]
        modulus = torch.fft.ifftshift(problem.y.double().mean(dim=1, keepdim=True), (2, 3))
        # A real image has the same modulus at opposite frequencies, so each was measured twice.
        modulus = (modulus + modulus.flip(2, 3).roll((1, 1), (2, 3))).clamp_min(0)[..., : size[1] // 2 + 1] / 2

        def with_modulus(padded: Tensor) -> Tensor:
            return torch.fft.irfft2(torch.fft.rfft2(padded, norm="ortho").sgn() * modulus, size, norm="ortho")

        def as_image(padded: Tensor) -> Tensor:
            inside = padded[..., :height, :width].clamp(0, 1)
            return torch.nn.functional.pad(inside, (0, size[1] - width, 0, size[0] - height))

        best = problem.blank()[:, :1]
        least = row_sum(best) + torch.inf
        for _ in range(self.starts):
            x = as_image(torch.special.ndtr(context.noise(best).double()))
            for _ in range(self.reflections):
                fitted = with_modulus(x)
                x = fitted.lerp(x + as_image(2 * fitted - x) - fitted, self.relaxation).round(decimals=_DECIMALS)
            for _ in range(self.projections):
                x = as_image(with_modulus(x))
            misfit = row_sum((with_modulus(x) - x).square())
            best, least = torch.where(misfit < least, x[..., :height, :width].to(best), best), misfit.minimum(least)
        return best.expand(-1, *problem.x_shape)
