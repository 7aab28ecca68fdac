"""Finding a print within its mount, or on a scanner's bed, whose faint noise would otherwise be taken for the print's.

A grid of 8 × 8 cells is sampled across the scan. A print is a solid rectangle of cells, perhaps turned, which are all
noisier than the evenly coloured cells around it. A sky over a textured ground seldom is: the smallest rectangle around
that ground holds some of the sky too.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.inverse.windows import to_floats

_SIDE, _MOST_CELLS = 8, 64
"""A cell's side in pixels, and the most cells each way."""
_QUIET = np.array([6, 4, 2.6, 1.6, 0.8]) / 255
"""The standard deviations below which a cell counts as mount. The highest that fits finds the innermost mount."""
_ANGLES = np.radians(sorted(range(-15, 16), key=abs))
_FEWEST = 25
"""The fewest cells in a print."""
_NOISIER, _EXCEPTIONS = 1.3, 0.03
"""A print's cells have this many times the mount's noise, but for this fraction and those in a flat colour."""
_EXCEPTIONS_IF_FRAMED = 0.25
"""Film has little grain in shadows and highlights. So many such cells may lie within four even sides."""
_EVEN, _EVEN_IF_ENCLOSED = 3 / 255, 12 / 255
"""How far the colour may stray along one side of a mount. A sky strays further."""


class Print(NamedTuple):
    """A rectangle that lies just within a print's edges."""

    angle: float
    bounds: np.ndarray
    """(2, 2): its least and greatest coordinates along its own two axes, in pixels."""
    rows: slice
    columns: slice
    """The part of the scan that holds it."""
    enclosed: bool
    """Whether the mount shows on three sides or more. With fewer, its edge may be a horizon."""
    contrast: float
    """The standard deviation of its brightness over 3 × 3 cells. That of a bare texture is small."""

    def covers(self, rows: Tensor, columns: Tensor) -> Tensor:
        """(len(rows), len(columns)) booleans."""
        cos, sin, ((top, left), (bottom, right)) = math.cos(self.angle), math.sin(self.angle), self.bounds.tolist()
        down, across = cos * rows[:, None] + sin * columns, cos * columns - sin * rows[:, None]
        return (down >= top) & (down <= bottom) & (across >= left) & (across <= right)


class _Cells(NamedTuple):
    centres: np.ndarray
    """(2, rows, columns), in pixels."""
    colour: np.ndarray
    """(C, rows, columns)."""
    std: np.ndarray
    spacing: float


def find_print(y: Tensor, device: torch.device | None = None, white: int | None = None) -> Print | None:
    """The largest print in a scan (C, H, W), or None if no mount is seen."""
    if min(y.shape[1:]) < 6 * _SIDE:
        return None
    cells = _sample(y, device, white)
    rim = np.concatenate([cells.std[[0, -1]].ravel(), cells.std[:, [0, -1]].ravel()])
    for limit in _QUIET:
        if (rim < limit).mean() >= 0.08 and (found := _print_among(cells, cells.std < limit)):
            return found
    return None


def _sample(y: Tensor, device: torch.device | None, white: int | None) -> _Cells:
    starts = [np.linspace(0, side - _SIDE, min(side // _SIDE, _MOST_CELLS)).astype(int) for side in y.shape[1:]]
    rows, columns = ((each[:, None] + np.arange(_SIDE)).ravel() for each in starts)
    sample = to_floats(torch.from_numpy(y.numpy()[:, rows][:, :, columns]).to(device), white).nan_to_num().float()
    cells = sample.unfold(1, _SIDE, _SIDE).unfold(2, _SIDE, _SIDE).flatten(3)
    # Measured from its first pixel, a flat cell has a deviation of exactly 0.
    offsets = cells - cells[..., :1]
    std = (offsets.square().mean(dim=3) - offsets.mean(dim=3).square()).mean(dim=0).clamp_min(0).sqrt()
    centres = np.stack(np.meshgrid(*starts, indexing="ij")) + (_SIDE - 1) / 2
    spacing = max(float(each[1]) for each in starts)
    return _Cells(centres, cells.mean(dim=3).numpy(force=True), std.numpy(force=True), spacing)


def _print_among(cells: _Cells, quiet: np.ndarray) -> Print | None:
    from scipy import ndimage

    # The opening drops dust, captions, and the mount's own outer edge.
    labels, _ = ndimage.label(ndimage.maximum_filter(ndimage.minimum_filter(~quiet, 3), 3))
    sizes = np.bincount(labels.ravel(), minlength=2)[1:]
    if sizes.max() < _FEWEST:
        return None
    solid = labels == sizes.argmax() + 1
    angle, turned, bounds = _smallest_rectangle(cells.centres, solid)
    # How far each cell lies beyond the top, the left, the bottom and the right.
    beyond = np.concatenate([bounds[0, :, None, None] - turned, turned - bounds[1, :, None, None]])
    distance, margin = beyond.max(axis=0), cells.spacing / 2 + _SIDE
    near, within = distance <= 3 * cells.spacing, distance <= -margin
    sides = [side for each in beyond if ((side := quiet & (each > 0) & (each == distance)) & near).sum() >= 3]
    noisy = cells.std[within & (cells.std > 0)]
    if not sides or len(noisy) < _FEWEST:
        return None
    enclosed, floor = len(sides) >= 3, max(np.median(cells.std[side & near]) for side in sides)
    stray = max(_stray(cells.colour[:, side & near if enclosed else side]) for side in sides)
    if stray > (_EVEN_IF_ENCLOSED if enclosed else _EVEN):
        return None
    framed = len(sides) == 4 and stray <= _EVEN
    if (noisy <= _NOISIER * floor).mean() > (_EXCEPTIONS_IF_FRAMED if framed else _EXCEPTIONS):
        return None
    rows, columns = (slice(int(each.min()) - 3, int(each.max()) + 5) for each in cells.centres[:, within])
    inner = bounds + np.array([[1], [-1]]) * (margin - _SIDE / 2)
    coarse = ndimage.uniform_filter(cells.colour.mean(axis=0), 3)[ndimage.minimum_filter(within, 3)]
    return Print(angle, inner, rows, columns, enclosed, float(coarse.std()) if coarse.size else 0.0)


def _smallest_rectangle(centres: np.ndarray, solid: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """Its angle, the centres along its axes, and its bounds. Size is counted in cells, since the scan may crop it."""
    cos, sin = np.cos(_ANGLES), np.sin(_ANGLES)
    turns = np.array([[cos, sin], [-sin, cos]], np.float32).transpose(2, 0, 1)
    own, others = (turns @ centres[:, each].astype(np.float32) for each in (solid, ~solid))
    low, high = own.min(axis=2, keepdims=True), own.max(axis=2, keepdims=True)
    best = ((others >= low) & (others <= high)).all(axis=1).sum(axis=1).argmin()
    turned = np.tensordot(turns[best], centres, 1)
    return float(_ANGLES[best]), turned, np.stack([turned[:, solid].min(axis=1), turned[:, solid].max(axis=1)])


def _stray(colours: np.ndarray) -> float:
    """How far four in five of these colours (C, N) lie from their median."""
    return float(np.quantile(np.abs(colours - np.median(colours, axis=1, keepdims=True)).max(axis=0), 0.8))
