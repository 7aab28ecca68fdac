"""Stages for a prior that can be told the noise's profile and where the holes are. One pass then does the work."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.diffusion.denoiser import Denoiser, level, to_model_range, to_unit_range
from pipeline.diffusion.noise_profile import BINS, ROUNDING_STD, NoiseProfile, binned
from pipeline.inverse.interpolation import interpolate_holes
from pipeline.inverse.plan import Stage, StageContext
from pipeline.inverse.problem import Problem
from pipeline.inverse.solvers.auto.ensemble import flipped_and_shifted

_CELLS_AT_ONCE = 16


def _ensemble(
    denoiser: Denoiser, y: Tensor, sigma: float, profile: NoiseProfile, passes: int, on_step: Callable[[int], None]
) -> Tensor:
    total = torch.zeros_like(y)
    for index in range(passes):
        total += flipped_and_shifted(denoiser, y, level(y, max(sigma, ROUNDING_STD)), index, profile)
        on_step(index + 1)
    return total.div_(passes)


def _with_guess(problem: Problem) -> tuple[Tensor, Tensor]:
    """y on [-1, 1] with its holes interpolated, and (B, 1, H, W) where they are."""
    observed = problem.observed[:, :1].to(problem.y)
    return interpolate_holes(to_model_range(problem.y), observed), 1 - observed


@dataclass(frozen=True)
class DenoiseWithProfile(Stage):
    """Remove white noise or grain, and fill any holes in the same passes."""

    name: ClassVar[str] = "denoise_with_profile"
    passes: int
    sigma: float
    clipped: bool
    holes: bool

    def cost(self) -> int:
        return self.passes

    def __call__(self, context: StageContext, x: Tensor) -> Tensor:
        problem, noise = context.problem, context.problem.noise.as_gaussian()
        assert noise is not None
        y, holes = _with_guess(problem) if self.holes else (to_model_range(problem.y), None)
        spectrum = binned(noise.power(y.new_empty(1, y.shape[1], 4 * BINS, 4 * BINS))).expand(len(y), -1, -1, -1)
        clipped = (problem.observed & (y.abs() == 1)).to(y) if self.clipped else None
        profile = NoiseProfile(spectrum, holes=holes, clipped=clipped)
        mean = _ensemble(context.denoiser, y, self.sigma, profile, self.passes, context.on_step)
        if self.sigma < ROUNDING_STD:
            # Below the lowest sigma that was trained, Tweedie's formula takes the score at that one.
            mean = torch.where(problem.observed, y.lerp(mean, (self.sigma / ROUNDING_STD) ** 2), mean)
        return to_unit_range(mean)


@dataclass(frozen=True)
class FillHoles(Stage):
    """Fill the holes of a picture without noise. Where they are sparse, the network sees only the cells around them."""

    name: ClassVar[str] = "fill_holes"
    passes: int
    cell: int
    margin: int

    def cost(self) -> int:
        return self.passes

    def __call__(self, context: StageContext, x: Tensor) -> Tensor:
        y, holes = _with_guess(context.problem)
        cells = F.max_pool2d(holes, self.cell, ceil_mode=True)[:, 0].cpu()
        for row, own in enumerate(cells):
            done = self.passes * row / len(y)

            def on_step(step: float, done: float = done) -> None:
                context.on_step(done + step / len(y))

            image, missing = y[row : row + 1], holes[row : row + 1]
            if own.sum() * (self.cell + 2 * self.margin) ** 2 < missing.numel():
                self._by_cells(context.denoiser, image, missing, (own.nonzero() * self.cell).tolist(), on_step)
            else:
                image.copy_(_ensemble(context.denoiser, image, 0, NoiseProfile(holes=missing), self.passes, on_step))
        return torch.where(context.problem.observed, context.problem.y, to_unit_range(y))

    def _by_cells(
        self, denoiser: Denoiser, y: Tensor, holes: Tensor, corners: list[list[int]], on_step: Callable[[float], None]
    ) -> None:
        """In place, for one row. A cell at the picture's edge takes all of its margin from the other side."""
        guess, sides = y.clone(), [min(self.cell + 2 * self.margin, side) for side in y.shape[2:]]

        def around(corner: list[int]) -> tuple[slice, ...]:
            axes = zip(corner, sides, y.shape[2:], strict=True)
            starts = [min(max(0, start - self.margin), whole - side) for start, side, whole in axes]
            return tuple(slice(start, start + side) for start, side in zip(starts, sides, strict=True))

        for first in range(0, len(corners), _CELLS_AT_ONCE):
            some = corners[first : first + _CELLS_AT_ONCE]
            parts = list(map(around, some))
            crops, missing = (
                torch.cat([each[..., rows, columns] for rows, columns in parts]) for each in (guess, holes)
            )
            filled = _ensemble(denoiser, crops, 0, NoiseProfile(holes=missing), self.passes, lambda step: None)
            for (top, left), (rows, columns), crop in zip(some, parts, filled, strict=True):
                inner = crop[:, top - rows.start :, left - columns.start :][:, : self.cell, : self.cell]
                y[0, :, top : top + self.cell, left : left + self.cell] = inner
            on_step(self.passes * (first + len(some)) / len(corners))
