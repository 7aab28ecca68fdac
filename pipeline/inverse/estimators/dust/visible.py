"""Dust as the network sees it in the picture itself, at several scales."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.inverse.estimators.dust.judgement import VisibleMarks, judged
from pipeline.inverse.estimators.dust.marks import Mark, marks_in, reduced, windows
from pipeline.inverse.estimators.dust.network import STRIDE, shipped

_COARSEST_SIDE = 480
"""The picture is halved again and again, while its longer side stays at least this long."""
_OFFSET = 0.6
"""Added to the log-odds. Training shows the network far more that looks like dust than a photograph has."""
_RIM = -0.3
"""The log-odds of a mark's faintest pixel."""


def visible_marks(y: Tensor, white: int | None, device: torch.device) -> VisibleMarks:
    size = tuple(y.shape[1:])
    factors = [2**level for level in range(1 + max(0, int(math.log2(max(size) / _COARSEST_SIDE))))]
    return judged({factor: _marks(y, factor, white, device) for factor in factors}, size)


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
    return odds[0, 0, :height, :width] / 2 + _OFFSET
