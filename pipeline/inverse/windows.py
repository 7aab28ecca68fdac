"""Cutting a large problem into windows that are solved one by one, so that memory does not grow with the picture."""

import ctypes
import math
import platform
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipeline.inverse.problem import Problem

SIDE = 1024
"""The longest side of the part that a window keeps."""
LARGE_PIXELS = 2**25
"""Past this size a picture takes so much of a worker's memory that saving more is worth a little time."""
HOLES_IN_PICTURE = "_holes_in_picture"
"""The name of `Window.holes_in_picture` among a window's tensors."""
_CONTEXT = 48
"""A window sees this many pixels around that part for the prior's sake, and more for the operator's."""
_RINGING, _MOST_RINGING = 3, 128
"""An inverse filter reaches further than its blur: about this many times as far again, up to this many pixels."""
_GRID = 16
"""Windows start at multiples of this in y, so that JPEG's blocks, a mosaic and a network's strides stay in place."""


class _Span(NamedTuple):
    """Along one axis of x."""

    seen: slice
    kept: slice
    faded: int
    """Before `kept`, so many pixels fade in over the window before."""

    def within(self, factor: int = 1, faded: bool = False) -> slice:
        """The part that is kept, counted from the window's start, on a grid that is `factor` times coarser."""
        start = self.kept.start - self.seen.start - faded * self.faded
        return slice(start // factor, (self.kept.stop - self.seen.start) // factor)


@dataclass(frozen=True)
class Window:
    rows: _Span
    columns: _Span
    whole: bool
    """Whether it is the only one. The measurement then need not be a picture."""
    holes_in_picture: tuple[float, ...] | None = None
    """For each row, the fraction of the whole picture that its mask leaves out."""

    @property
    def origin(self) -> tuple[int, int]:
        return self.rows.seen.start, self.columns.seen.start

    def of(self, problem: Problem, device: torch.device, white: int | None = None) -> Problem:
        """This part of a problem, as floats on the device. The problem's own y and mask may be whole numbers."""

        def cut(planes: Tensor) -> Tensor:
            if self.whole:
                return planes
            factor = problem.x_shape[1] // planes.shape[-2]
            rows, columns = (slice(each.seen.start // factor, each.seen.stop // factor) for each in self._spans)
            return planes[..., rows, columns]

        y = to_floats(cut(problem.y).to(device), white)
        tensors = {
            name: cut(values).to(device).to(y.dtype) if name == "mask" else values.to(device)
            for name, values in problem.tensors.items()
        }
        shape = problem.x_shape[0], *(each.seen.stop - each.seen.start for each in self._spans)
        rows, columns = (
            (each.seen.start / side, each.seen.stop / side)
            for each, side in zip(self._spans, problem.x_shape[1:], strict=True)
        )
        noise = problem.noise if self.whole else problem.noise.within(rows, columns)
        if self.holes_in_picture:
            tensors[HOLES_IN_PICTURE] = y.new_tensor(self.holes_in_picture)
        return replace(problem, y=y, noise=noise, tensors=tensors, x_shape=shape)

    def kept_of_y(self, part: Problem) -> tuple[Any, ...]:
        """The index of this window's share of its own y. Every measured value is in one window's share."""
        if self.whole:
            return (...,)
        return ..., *(each.within(part.x_shape[1] // part.y.shape[2]) for each in self._spans)

    def write(self, x: Tensor, into: Tensor, white: int | None = None) -> None:
        """Put a window's result into the whole, which may hold whole numbers. Windows must come in their order."""
        x = x[..., self.rows.within(faded=True), self.columns.within(faded=True)]
        rows, columns = (slice(each.kept.start - each.faded, each.kept.stop) for each in self._spans)
        place = into[..., rows, columns]
        if self.rows.faded or self.columns.faded:
            down, across = (
                ((torch.arange(side, device=x.device) + 1) / (each.faded + 1)).clamp_max(1).to(x)
                for side, each in zip(x.shape[2:], self._spans, strict=True)
            )
            x = to_floats(place.to(x.device), white).lerp(x, down[:, None] * across)
        if not into.is_floating_point():
            x = (x * (white or torch.iinfo(into.dtype).max)).round_().to(into.dtype)
        place.copy_(x)

    @property
    def _spans(self) -> tuple[_Span, _Span]:
        return self.rows, self.columns


def to_floats(samples: Tensor, white: int | None = None) -> Tensor:
    """Whole numbers of 8 or 16 bits as intensities on [0, 1], where 1 is `white` or else their largest value.

    Floats stay as they are.
    """
    if samples.is_floating_point():
        return samples
    white = white or torch.iinfo(samples.dtype).max
    return samples.to(torch.float32, memory_format=torch.contiguous_format).div_(white)


def release_freed_memory() -> None:
    """Windows of unlike sizes leave gaps in glibc's heap, which would otherwise add up to gigabytes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def can_be_cut(problem: Problem) -> bool:
    """Whether the operator's reach is bounded, and y is a picture whose sides are one whole fraction of x's."""
    if problem.y.ndim != 4 or problem.operator.reach(problem.tensors) is None:
        return False
    factor = problem.x_shape[1] // problem.y.shape[2]
    return [factor * side for side in problem.y.shape[2:]] == list(problem.x_shape[1:])


def windows(problem: Problem, local: bool) -> list[Window]:
    """Row by row. There is one if the problem is small or cannot be cut, or if the solver is not `local`."""
    if not local or max(problem.x_shape[1:]) <= SIDE or not can_be_cut(problem):
        rows, columns = (_Span(slice(0, side), slice(0, side), 0) for side in problem.x_shape[1:])
        return [Window(rows, columns, whole=True)]
    reach, grid = problem.operator.reach(problem.tensors) or 0, _GRID * (problem.x_shape[1] // problem.y.shape[2])
    margin = grid * math.ceil((_CONTEXT + reach + min(_RINGING * reach, _MOST_RINGING)) / grid)
    spans = (_spans(side, margin, grid) for side in problem.x_shape[1:])
    mask = problem.tensors.get("mask")
    holes = None if mask is None else tuple(1 - int(each.count_nonzero()) / each.numel() for each in mask)
    return [Window(rows, columns, False, holes) for rows, columns in product(*spans)]


def _spans(length: int, margin: int, grid: int) -> list[_Span]:
    step = grid * math.ceil(length / math.ceil(length / SIDE) / grid)
    return [
        _Span(slice(max(0, start - grid - margin), min(length, stop + margin)), slice(start, stop), min(start, grid))
        for start, stop in pairwise([*range(0, length, step), length])
    ]
