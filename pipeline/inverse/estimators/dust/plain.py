"""Marks that stand alone on a smooth ground, where a few of them are beyond doubt in an otherwise clean scan."""

import math

from pipeline.inverse.estimators.dust.marks import Mark

_DARKEST_GROUND = 0.45
"""On a darker one, a point of light may be a star, or a daisy in grass."""
_WIDEST = 14
"""In pixels of the scan itself. Reduced far enough, a small cloud looks like a speck."""
_MOST_UNREST = 0.025
_FAINTEST, _OVER_UNREST, _OVER_CLUTTER = 0.06, 8.0, 3.0
"""A plain mark's contrast is at least this, and so many times the unrest and the clutter around it."""
_LIGHT, _DARK = 0.5, 4.0
"""The log-odds from which a mark counts. Birds, twigs and pebbles are dark, and little in a picture is light."""
_MOST_EACH, _ENOUGH = 1.5, 4.0
"""One or two marks never suffice: they may be the moon, or buttons."""
_ONCE_SURE, _NEAR, _BOLDER = 1.5, 1.0, 1.5
"""Where enough count, a lone dark mark needs so much less, and one near detail so much more and at most this energy."""


def plain_marks(marks: list[Mark], area: float) -> list[Mark]:
    """Those that may be filled. `area` is that of the picture at their scale, in photographs from BSDS."""
    found = []
    for sign, least in ((1, _LIGHT), (-1, _DARK)):
        alike = [mark for mark in marks if sign * mark.contrast > 0 and _stands_out(mark)]
        alone = [mark for mark in alike if _stands_alone(mark)]
        # A rod or a wire may show as several lone dashes, so only specks are evidence.
        specks = (mark for mark in alone if mark.counts and not mark.is_line)
        evidence = sum(min(_MOST_EACH, max(0, mark.strength - least)) for mark in specks)
        if evidence >= _ENOUGH * math.sqrt(max(1, area)):
            boldest = _BOLDER * max(mark.energy for mark in alone)
            needed = {True: max(_LIGHT, least - _ONCE_SURE), False: least + _NEAR}
            found += [mark for mark in alike if mark.energy <= boldest and mark.strength >= needed[_stands_alone(mark)]]
    return found


def _stands_out(mark: Mark) -> bool:
    least = max(_FAINTEST, _OVER_CLUTTER * mark.clutter)
    return mark.ground >= _DARKEST_GROUND and abs(mark.contrast) >= least and mark.width * mark.factor <= _WIDEST


def _stands_alone(mark: Mark) -> bool:
    return mark.unrest <= min(_MOST_UNREST, abs(mark.contrast) / _OVER_UNREST)
