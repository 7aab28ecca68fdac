"""A picture's grain as the noise network reads it: its spectrum, and its level by brightness and by region."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.inverse.estimators.noise_features import CELL, LEAST_POWER, TILE, Cells, cells_of, table_features
from pipeline.inverse.estimators.noise_floor import Cut
from pipeline.inverse.estimators.noise_network import hats, trained_network
from pipeline.inverse.interpolation import interpolate_holes
from pipeline.inverse.noise import Grain

VISIBLE = 3 / 255
_MOST_TILES = 256
_OFFSETS = (3, 5)
"""Where tiles start in JPEG's grid, so that the edges of its blocks lie within ours."""
_FEWEST_CELLS, _LEAST_SHARE = 48, 0.25
"""With fewer cells that count, as in a drawing or behind a dense mask, the network is not asked."""
_MOST_MASKED = 0.06
"""The fraction of a cell that may be interpolated."""
_TWICE = (1, 2, 3, 5, 7, 9)
"""Where `noise.FREQUENCIES` has twice each of its first frequencies."""
VERY_COARSE, _CLEARLY_MORE = 14, 1.3
"""What is read at half the size counts if it has this `coarseness`, and this many times the level at full size."""
_MIDDLE = slice(3, 7)
_MID_TONES, _MOST_UNEVEN = 0.38, 5
"""Within the first of mid-grey, grain does not vary by more than the second factor. Sand below a sky does."""
_TONES, _REGIONS = 9, 4
_SMOOTH_TONES, _EVEN_REGIONS = 0.004, 0.002
"""The weights of two penalties, beside the mean squared misfit: on steps in the curve, and on any change by region."""


class GrainReading(NamedTuple):
    grain: Grain
    least: float
    most: float
    """The noise is weaker than the first, or stronger than the second, with a chance of one in ten each."""


class _Scale(NamedTuple):
    """What the network says of a picture at one size."""

    power: Tensor
    """(C, 10): at `noise.FREQUENCIES`, in squared levels of 255."""
    bounds: tuple[float, float]
    """`least` and `most`, over the likeliest level."""
    curve: Tensor
    regions: Tensor

    def reading(self) -> GrainReading:
        mean = _grain(1, self.power).power(torch.empty(1, len(self.power), 128, 128)).mean().item()
        uneven = {"by_brightness": _rounded(self.curve), "by_region": tuple(map(_rounded, self.regions))}
        grain = _grain(math.sqrt(mean) / 255, self.power / mean).model_copy(update=uneven)
        return GrainReading(grain, grain.sigma * min(1, self.bounds[0]), grain.sigma * max(1, self.bounds[1]))


def read_grain(cut: Cut, box: tuple[range, range], size: tuple[int, int], steps: Tensor | None) -> GrainReading | None:
    """Read the rows and columns `box` of a picture of that `size`, with the quantisation `steps` of its JPEG.

    It gives None for what the network has not learned: a small picture, or one that is not grey or RGB on [0, 1].
    """
    if not (whole := _read(cut, box, size, steps, 1)):
        return None
    found = whole.reading()
    # Grain that is ten pixels wide passes for a soft picture, but not at half the size.
    if halved := _read(cut, box, size, None, 2):
        low = 4 * halved.power[:, _TWICE]
        power = torch.cat([low, whole.power[:, len(_TWICE) :].minimum(low[:, -1:])], dim=1)
        # Shrinking keeps nearly all of its variance, which interpolating so steep a spectrum would overstate.
        power *= (halved.reading().grain.sigma / halved._replace(power=power).reading().grain.sigma) ** 2
        other = halved._replace(power=power).reading()
        if coarseness(other.grain) >= VERY_COARSE and other.least > max(_CLEARLY_MORE * found.grain.sigma, VISIBLE):
            return other
    return found


def coarseness(grain: Grain) -> float:
    """Its power at 1/16 cycle a pixel, over its mean power."""
    return sum(each[0] for each in grain.spectrum) / len(grain.spectrum)


def _read(
    cut: Cut, box: tuple[range, range], size: tuple[int, int], steps: Tensor | None, shrunk: int
) -> _Scale | None:
    side = TILE * shrunk
    if not (corners := _corners(box, side, _MOST_TILES // shrunk**2)):
        return None
    parts = [cut(slice(top, top + side), slice(left, left + side)) for top, left in corners]
    tiles, observed = (torch.stack(each).float() for each in zip(*parts, strict=True))
    observed, channels = observed[:, None], tiles.shape[1]
    if not observed.all():
        tiles = interpolate_holes(tiles, observed)
    if channels not in (1, 3) or not (tiles - 0.5).abs().amax() <= 1:
        return None
    cells = cells_of(F.avg_pool2d(tiles, shrunk))
    counts = cells.counts & (F.avg_pool2d(observed, CELL * shrunk).flatten() >= 1 - _MOST_MASKED)
    if counts.sum() < max(_FEWEST_CELLS, _LEAST_SHARE * len(counts)):
        return None
    batch = Cells(*(each[None] for each in cells._replace(counts=counts)))
    reading = trained_network(tiles.device)(batch, table_features(steps)[None].to(tiles.device))
    spectrum, variance, local, brightness, counts = (
        each.cpu() for each in (*(each[0] for each in reading), cells.brightness, counts)
    )
    centres = shrunk * torch.arange(CELL / 2, TILE, CELL)
    places = (torch.tensor(corners)[:, None] + torch.cartesian_prod(centres, centres)).flatten(0, 1)
    logs, brightness, places = local[counts] / 2, brightness[counts], places[counts] / torch.tensor(size)
    least, _, most = ((variance - variance[1]) / 2).exp().tolist()
    if steps is None and (ratio := _excess(spectrum, batch)) > _MOST_UNEVEN:
        least /= ratio
    # Grey was read as three equal channels.
    power = (spectrum.exp() - LEAST_POWER).clamp_min(LEAST_POWER / 4)[:channels] * channels / 3
    return _Scale(power, (least, most), *_levels(logs, brightness, places))


def _excess(spectrum: Tensor, cells: Cells) -> float:
    """The level of this grain over all that the quieter mid-tones hold, in the middle frequencies of brightness."""
    middle = cells.features[cells.counts & ((cells.brightness - 0.5).abs() < _MID_TONES)][:, _MIDDLE].mean(dim=1).cpu()
    return ((spectrum[0, _MIDDLE].mean() - middle.quantile(0.1)) / 2).exp().item() if len(middle) else 1.0


def _corners(box: tuple[range, range], side: int, most: int) -> list[tuple[int, int]]:
    """Of tiles that cover a small picture, and are spread evenly over a large one."""
    firsts = [span.start + (offset - span.start) % 8 for span, offset in zip(box, _OFFSETS, strict=True)]
    rooms = [span.stop - side - first for span, first in zip(box, firsts, strict=True)]
    if min(rooms) < 0:
        return []
    few, many = sorted(counts := [math.ceil(room / side) + 1 for room in rooms])
    fewer = max(1, round(few * min(1, math.sqrt(most / (few * many)))))
    counts = [fewer if count == few else min(many, most // fewer) for count in counts]
    tops, lefts = (
        (first + 8 * np.linspace(0, room // 8, count).round().astype(int)).tolist()
        for first, room, count in zip(firsts, rooms, counts, strict=True)
    )
    return [(top, left) for top in tops for left in lefts]


def _levels(logs: Tensor, brightness: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """Factors by brightness and by region, fitted to the cells' log levels. Their product has a mean square of 1."""
    down, across = hats(places, _REGIONS).unbind(dim=1)
    design = torch.cat([hats(brightness, _TONES), (down[:, :, None] * across[:, None]).flatten(1)], dim=1)
    steps = torch.eye(_TONES).diff(dim=0)
    penalty = torch.block_diag(_SMOOTH_TONES * steps.T @ steps, _EVEN_REGIONS * torch.eye(_REGIONS**2))
    fitted = torch.linalg.solve(design.T @ design / len(logs) + penalty, design.T @ logs / len(logs))
    scale = (2 * design @ fitted).exp().mean().sqrt()
    curve, regions = fitted[:_TONES].exp() / scale, fitted[_TONES:].exp().reshape(_REGIONS, _REGIONS)
    return curve.clamp(0.1, 10), regions.clamp(0.1, 10)


def _grain(sigma: float, power: Tensor) -> Grain:
    rows = [_rounded(each) for each in power]
    return Grain(sigma=sigma, spectrum=tuple(row[2:] for row in rows), coarse=tuple(row[:2] for row in rows))


def _rounded(values: Tensor) -> tuple[float, ...]:
    return tuple(float(f"{each:.3g}") for each in values.tolist())
