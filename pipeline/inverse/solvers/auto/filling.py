"""Filling the holes of a picture with little or no noise, with a prior that can be told where they are."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.diffusion.denoiser import level, to_unit_range
from pipeline.diffusion.noise_profile import ROUNDING_STD, NoiseProfile
from pipeline.inverse.plan import Annealed, StageContext
from pipeline.inverse.solvers.auto.ensemble import flipped_and_shifted
from pipeline.inverse.solvers.auto.profiled import with_guess

_CELLS_AT_ONCE = 16

Part = tuple[int, tuple[slice, slice], tuple[slice, slice]]
"""A row's index, the part of its image that the network sees, and the part whose result is kept."""


@dataclass(frozen=True)
class FillHoles(Annealed):
    """The network improves the interpolated guess, and then plug-and-play ADMM runs with the plain denoiser.

    Where holes are sparse, only the cells that hold some are worked on, each with a margin around it.
    """

    name: ClassVar[str] = "fill_holes"
    guesses: int
    cell: int
    margin: int

    def cost(self) -> int:
        return self.guesses + self.steps

    def __call__(self, context: StageContext, x: Tensor) -> Tensor:
        guess, holes = with_guess(context.problem)
        x, batches = guess.clone(), self._batches(holes)
        for index, parts in enumerate(batches):
            crops, missing = (
                torch.stack([each[row, :, rows, columns] for row, (rows, columns), _ in parts])
                for each in (guess, holes)
            )
            filled = self._filled(context, crops, missing, partial(self._report, context, index, len(batches)))
            for (row, seen, (rows, columns)), crop in zip(parts, filled, strict=True):
                place = x[row, :, rows, columns]
                top, left = rows.start - seen[0].start, columns.start - seen[1].start
                place.copy_(crop[:, top : top + place.shape[1], left : left + place.shape[2]])
        return torch.where(context.problem.observed, context.problem.y, to_unit_range(x))

    def _report(self, context: StageContext, batch: int, batches: int, step: int) -> None:
        context.on_step((batch * self.cost() + step) / batches)

    def _filled(self, context: StageContext, x: Tensor, holes: Tensor, on_step: Callable[[int], None]) -> Tensor:
        for index in range(self.guesses):
            profile = NoiseProfile(holes=holes)
            x = x.lerp(flipped_and_shifted(context.denoiser, x, level(x, ROUNDING_STD), index, profile), holes)
            on_step(index + 1)
        # The dual variable gives the denoiser back what it removed from the observed pixels.
        dual = torch.zeros_like(x)
        for index, sigma in enumerate(self.sigmas(context), start=self.guesses):
            mean = flipped_and_shifted(context.denoiser, x + dual, level(x, sigma), index)
            dual, x = dual.addcmul(x - mean, 1 - holes), x.lerp(mean, holes)
            on_step(index + 1)
        return x

    def _batches(self, holes: Tensor) -> list[list[Part]]:
        """The parts of each batch have one size. A row is taken whole where its cells would cost more."""
        size, everything = holes.shape[2:], (slice(0, holes.shape[2]), slice(0, holes.shape[3]))
        whole: list[Part] = []
        cells: list[Part] = []
        for row, own in enumerate(F.max_pool2d(holes, self.cell, ceil_mode=True)[:, 0].cpu()):
            if own.sum() * (self.cell + 2 * self.margin) ** 2 >= size.numel():
                whole.append((row, everything, everything))
                continue
            for top, left in (own.nonzero() * self.cell).tolist():
                kept = slice(top, top + self.cell), slice(left, left + self.cell)
                cells.append((row, (self._around(top, size[0]), self._around(left, size[1])), kept))
        batches = (cells[first : first + _CELLS_AT_ONCE] for first in range(0, len(cells), _CELLS_AT_ONCE))
        return [each for each in (whole, *batches) if each]

    def _around(self, start: int, length: int) -> slice:
        """A cell at the picture's edge takes all of its margin from the other side."""
        side = min(self.cell + 2 * self.margin, length)
        first = min(max(0, start - self.margin), length - side)
        return slice(first, first + side)
