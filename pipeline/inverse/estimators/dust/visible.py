"""Dust as the network sees it in the picture itself, at several scales, and the judgement of whether it is dust."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.inverse.estimators.dust.marks import Mark, marks_in, reduced, windows
from pipeline.inverse.estimators.dust.network import STRIDE, shipped

_COARSEST_SIDE = 480
"""The picture is halved again and again, while its longer side stays at least this long."""
_RIM, _SUSPECT, _SURE = -0.5, 0.5, 1.2
"""Log-odds: of a mark's faintest pixel, of its strongest, and of the strongest in a mark that counts as evidence."""
_DUSTY = 20.0
"""The evidence that makes a picture of one megapixel dusty. Half of it is reported, and left."""
_FOUND_ALREADY = 0.2
"""A coarse mark is dropped if this share of it was found at finer scales, which outline it better."""
_NIGHT, _MOST_ROUND = 0.3, 0.9


class VisibleMarks(NamedTuple):
    marks: list[Mark]
    confidence: float
    doubt: str | None = None
    """Why the marks should be left, to follow "because"."""


def visible_marks(y: Tensor, white: int | None, device: torch.device) -> VisibleMarks:
    """Every photograph has a few details that look like dust, so a scale counts only if it shows enough sure marks."""
    size = tuple(y.shape[1:])
    factors = [2**level for level in range(1 + max(0, int(math.log2(max(size) / _COARSEST_SIDE))))]
    scales = [_marks(y, factor, white, device) for factor in factors]
    weights = [_evidence(marks, math.prod(size) / factor**2) for marks, factor in zip(scales, factors, strict=True)]
    most = max(weights)
    confidence, sure = most / (1 + most), [mark for mark in scales[weights.index(most)] if mark.strength >= _SURE]
    if most < 0.5:
        return VisibleMarks([], confidence)
    if _may_be_stars(sure):
        return VisibleMarks(sure, min(confidence, 0.5), "they could as well be stars or distant lights")
    if most < 1:
        return VisibleMarks(sure, confidence, "so few could as well be a part of the picture")
    found, taken = [], np.zeros(size, bool)
    for marks, weight in zip(scales, weights, strict=True):
        least = _SUSPECT if weight >= 1 and marks[0].factor == 1 else _SURE
        for mark in (mark for mark in marks if mark.strength >= least):
            if taken[place := mark.at_full_size(size)].mean() < _FOUND_ALREADY:
                taken[place] = True
                found.append(mark)
    return VisibleMarks(found, confidence)


def _evidence(marks: list[Mark], pixels: float) -> float:
    total = sum(max(0, mark.strength - _SURE) for mark in marks if mark.counts)
    return total / (_DUSTY * math.sqrt(max(pixels / 1e6, 0.1)))


def _may_be_stars(marks: list[Mark]) -> bool:
    """Dust falls anywhere, and some of it is hairs."""
    starlike = sum(mark.ground < _NIGHT and mark.length < 3 * mark.width + 3 for mark in marks)
    return starlike > _MOST_ROUND * len(marks)


def _marks(y: Tensor, factor: int, white: int | None, device: torch.device) -> list[Mark]:
    """In the picture (C, H, W) as it is when reduced by this factor. A mark's strength is its log-odds."""
    marks: list[Mark] = []
    for window in windows(tuple(y.shape[1:]), factor):
        picture = reduced(y, window, factor, white, device)
        odds = _log_odds(picture).cpu().numpy()
        marks += marks_in(window, factor, odds > _RIM, odds, _SUSPECT, picture.mean(dim=0).cpu().numpy())
    return marks


@torch.no_grad()
def _log_odds(picture: Tensor) -> Tensor:
    """The mean of two views, the second turned over, which seldom share a false alarm."""
    height, width = picture.shape[1:]
    rgb = picture if len(picture) == 3 else picture.mean(dim=0).expand(3, -1, -1)
    x, network = F.pad(rgb[None], (0, -width % STRIDE, 0, -height % STRIDE), "replicate"), shipped(picture.device)
    odds = network(x) + network(x.flip(2, 3).mT).mT.flip(2, 3)
    return odds[0, 0, :height, :width] / 2
