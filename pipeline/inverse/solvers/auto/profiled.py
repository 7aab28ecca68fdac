"""Denoising with a prior that can be told the noise's profile and where the holes are."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.diffusion.denoiser import level, to_model_range, to_unit_range
from pipeline.diffusion.noise_profile import BINS, ROUNDING_STD, NoiseProfile, binned
from pipeline.inverse.interpolation import interpolate_holes
from pipeline.inverse.plan import Stage, StageContext
from pipeline.inverse.problem import Problem
from pipeline.inverse.solvers.auto.ensemble import flipped_and_shifted

_NEIGHBOURHOOD = 7


def with_guess(problem: Problem) -> tuple[Tensor, Tensor]:
    """y on [-1, 1] with its holes interpolated, and (B, 1, H, W) where they are."""
    observed = problem.observed[:, :1].to(problem.y)
    return interpolate_holes(to_model_range(problem.y), observed), 1 - observed


def _blank(y: Tensor) -> Tensor:
    """(B, 1, H, W): the pixels of squares that are all black or all white, on [-1, 1]. Noise would leave none."""

    def over_squares(marks: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        for axis in (2, 3):
            length = marks.shape[axis] - _NEIGHBOURHOOD + 1
            marks = reduce(combine, (marks.narrow(axis, shift, length) for shift in range(_NEIGHBOURHOOD)))
        return marks

    margin = (_NEIGHBOURHOOD // 2,) * 4
    ends = torch.stack([y.amin(dim=1) == 1, y.amax(dim=1) == -1], dim=1)
    centres = over_squares(F.pad(ends, margin, value=True), torch.logical_and).any(dim=1, keepdim=True)
    return over_squares(F.pad(centres, margin), torch.logical_or)


@dataclass(frozen=True)
class DenoiseWithProfile(Stage):
    """Remove white noise or grain, and fill any holes in the same passes."""

    name: ClassVar[str] = "denoise_with_profile"
    passes: int
    sigma: float
    clipped: bool
    holes: bool
    bounded: bool
    """Whether the change to observed pixels is held to the noise's size. Beside holes, the network's own error can
    exceed faint noise."""

    def cost(self) -> int:
        return self.passes

    def __call__(self, context: StageContext, x: Tensor) -> Tensor:
        problem, noise = context.problem, context.problem.noise.as_gaussian()
        assert noise is not None
        y, holes = with_guess(problem) if self.holes else (to_model_range(problem.y), None)
        spectrum = binned(noise.power(y.new_empty(1, y.shape[1], 4 * BINS, 4 * BINS))).expand(len(y), -1, -1, -1)
        clipped = (problem.observed & (y.abs() == 1)).to(y) if self.clipped else None
        uneven = noise.level(to_unit_range(y))
        profile = NoiseProfile(spectrum, level=uneven, holes=holes, clipped=clipped)
        mean, sigma = torch.zeros_like(y), level(y, max(self.sigma, ROUNDING_STD))
        for index in range(self.passes):
            mean.add_(flipped_and_shifted(context.denoiser, y, sigma, index, profile), alpha=1 / self.passes)
            context.on_step(index + 1)
        if self.bounded:
            observed = problem.observed[:, :1].to(y)
            squares = torch.cat([(mean - y).square().mean(dim=1, keepdim=True) * observed, observed], dim=1)
            change, count = F.avg_pool2d(squares, _NEIGHBOURHOOD, 1, _NEIGHBOURHOOD // 2).split(1, dim=1)
            # If the change is the noise plus an independent error, this share of it is the best estimate of the noise.
            variance = self.sigma**2 * (1 if uneven is None else uneven.square())
            share = (variance * count / change.clamp_min(1e-20)).clamp_max(1)
            mean = torch.where(problem.observed, y.lerp(mean, share), mean)
        if clipped is not None:
            mean = torch.where(_blank(y * clipped), y, mean)
        return to_unit_range(mean)
