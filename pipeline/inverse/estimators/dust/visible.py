"""Dust as the network sees it in the picture itself, at several scales, and the judgement of whether it is dust."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.inverse.estimators.dust.marks import Mark, marks_in, reduced, windows
from pipeline.inverse.estimators.dust.network import STRIDE, shipped
from pipeline.inverse.estimators.dust.plain import plain_marks

_COARSEST_SIDE = 480
"""The picture is halved again and again, while its longer side stays at least this long."""
_RIM, _SUSPECT, _SURE = -0.3, 0.5, 1.0
"""Log-odds: of a mark's faintest pixel, of its strongest in a dusty scan, and of the strongest if it is evidence."""
_CELLS, _MOST_PER_CELL, _SPECK = 8, 2.0, 12
"""Evidence is summed in so many cells a side, up to this much in each. A line counts once per so many pixels."""
_DUSTY, _TUNED_PIXELS = 42.0, 481 * 321
"""The evidence that makes a picture of that size dusty. Of 100 clean photographs from BSDS, 4 reach it."""
_WORTH_A_WORD = 0.55
"""From this share of it on, the marks are reported, and left."""
_CLUTTER, _CERTAIN = (0.02, 0.16), 4.0
"""Over this range of clutter around a mark, the log-odds that it needs rise to this."""
_USUAL, _BEYOND_DOUBT = 0.9, 5.0
"""It needs 1 more for each doubling of its energy past this quantile of the scan's marks, up to this in all."""
_LONG, _CRACK = 0.1, 2.0
"""A crack is bold by its length alone. Past this share of the picture's longer side, a mark needs this at most."""
_DARK, _RESTLESS = 3.0, 0.03
"""A dark mark needs so much more in surroundings of this unrest, where it may be a spire, a mast or a twig."""
_OTHER_SCALE = 2.5
"""It needs so much more at any scale but the finest that is dusty."""
_FOUND_ALREADY = 0.2
"""A coarse mark is dropped if this share of it was found at finer scales, which outline it better."""
_NIGHT, _MOST_AT_NIGHT, _FEWEST_HAIRS = 0.3, 0.7, 0.08
"""Marks may be stars if this share of them is light on a ground so dark, and fewer than this of those are long."""


class VisibleMarks(NamedTuple):
    marks: list[Mark]
    confidence: float
    doubt: str | None = None
    """Why the marks should be left, to follow "because"."""
    passed_over: Sequence[Mark] = ()
    """Likely marks that are not among those, where they are the greater part of the damage."""


def visible_marks(y: Tensor, white: int | None, device: torch.device) -> VisibleMarks:
    size = tuple(y.shape[1:])
    factors = [2**level for level in range(1 + max(0, int(math.log2(max(size) / _COARSEST_SIDE))))]
    return _judged({factor: _marks(y, factor, white, device) for factor in factors}, size)


def _judged(scales: dict[int, list[Mark]], size: tuple[int, ...]) -> VisibleMarks:
    """Every photograph has details that look like dust, so a scale must show many sure marks or a few plain ones."""
    weights = {factor: _evidence(marks, size, factor) for factor, marks in scales.items()}
    most = max(weights.values())
    sure = [mark for mark in scales[max(weights, key=weights.__getitem__)] if mark.strength >= _SURE]
    plain = [mark for factor, marks in scales.items() for mark in plain_marks(marks, _area(size, factor))]
    confidence = most / (1 + most)
    if most < _WORTH_A_WORD and not plain:
        return VisibleMarks([], confidence)
    if _may_be_stars(sure):
        return VisibleMarks(sure, min(confidence, 0.5), "they could as well be stars or distant lights")
    if most < 1 and not plain:
        return VisibleMarks(sure, confidence, "so few could as well be a part of the picture")
    dusty = next((factor for factor, weight in weights.items() if weight >= 1), None)
    own = scales[dusty or plain[0].factor]
    typical = [mark for mark in own if mark.strength > _SURE] if dusty else plain
    usual = float(np.quantile([mark.energy for mark in typical], _USUAL))
    likely = [
        mark
        for mark in (chain(*scales.values()) if dusty else own)
        if mark.strength >= _needed(mark, usual, max(size)) + _OTHER_SCALE * (mark.factor != dusty)
    ]
    found, taken = [], np.zeros(size, bool)
    for mark in sorted(likely + plain, key=lambda mark: mark.factor):
        if taken[place := mark.at_full_size(size)].mean() < _FOUND_ALREADY:
            taken[place] = True
            found.append(mark)
    rest = [mark for mark in own if mark.strength > _CRACK and taken[mark.at_full_size(size)].mean() < _FOUND_ALREADY]
    greater = sum(mark.energy for mark in rest) > sum(mark.energy for mark in found)
    return VisibleMarks(found, max(confidence, 0.5), passed_over=rest if greater else ())


def _area(size: tuple[int, ...], factor: int) -> float:
    return math.prod(size) / factor**2 / _TUNED_PIXELS


def _needed(mark: Mark, usual: float, side: int) -> float:
    """A mark amid detail, or far bolder than the scan's others, is often a highlight, and its fill does most harm."""
    doublings = math.log2(max(1, mark.energy / max(usual, 1e-6)))
    most = _CRACK if mark.length * mark.factor > _LONG * side else _BEYOND_DOUBT
    dark = _DARK * (mark.contrast < 0 and mark.unrest > _RESTLESS)
    return min(most, float(np.interp(mark.clutter, _CLUTTER, (_SUSPECT, _CERTAIN))) + doublings + dark)


def _evidence(marks: list[Mark], size: tuple[int, ...], factor: int) -> float:
    """1 is enough. Dust falls all over, while spray or daisies keep to their part, so each cell's say is limited."""
    cells, sides = np.zeros((_CELLS, _CELLS)), np.array(size)[:, None] / factor
    for mark in (mark for mark in marks if mark.strength > _SURE):
        rows, columns = (mark.pixels * _CELLS // sides).astype(int)
        np.add.at(cells, (rows, columns), (mark.strength - _SURE) * max(1, mark.length / _SPECK) / len(rows))
    # Details that look like dust grow in number with the pixels, and dust does not.
    area = _area(size, factor)
    return float(np.minimum(cells / max(1, math.sqrt(area), area / 4), _MOST_PER_CELL).sum()) / _DUSTY


def _may_be_stars(marks: list[Mark]) -> bool:
    """Dust falls anywhere, and some of it is hairs."""
    lights = [mark for mark in marks if mark.ground < _NIGHT and mark.contrast > 0]
    hairs = sum(mark.is_line for mark in lights)
    return len(lights) > _MOST_AT_NIGHT * len(marks) and hairs < _FEWEST_HAIRS * len(lights)


def _marks(y: Tensor, factor: int, white: int | None, device: torch.device) -> list[Mark]:
    """In the picture (C, H, W) as it is when reduced by this factor. A mark's strength is its log-odds."""
    marks: list[Mark] = []
    for window in windows(tuple(y.shape[1:]), factor):
        picture = reduced(y, window, factor, white, device)
        odds = _log_odds(picture).cpu().numpy()
        marks += marks_in(window, factor, odds > _RIM, odds, 0, picture.mean(dim=0).cpu().numpy())
    return marks


@torch.no_grad()
def _log_odds(picture: Tensor) -> Tensor:
    """The mean of two views, the second turned over, which seldom share a false alarm."""
    height, width = picture.shape[1:]
    rgb = picture if len(picture) == 3 else picture.mean(dim=0).expand(3, -1, -1)
    x, network = F.pad(rgb[None], (0, -width % STRIDE, 0, -height % STRIDE), "replicate"), shipped(picture.device)
    odds = network(x) + network(x.flip(2, 3).mT).mT.flip(2, 3)
    return odds[0, 0, :height, :width] / 2
