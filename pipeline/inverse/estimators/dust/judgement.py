"""Whether the marks that the network sees are dust, or details of the picture that look like it."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from pipeline.inverse.estimators.dust.marks import Mark
from pipeline.inverse.estimators.dust.plain import plain_marks

_SUSPECT, _SURE = 0.5, 1.5
"""The log-odds from which a mark is filled in a dusty scan, and from which it is evidence that a scan is dusty."""
_CELLS, _MOST_PER_CELL, _SPECK = 8, 2.0, 12
"""Evidence is summed in so many cells a side, up to this much in each. A line counts once per so many pixels."""
_DUSTY_IF_LIGHT, _DUSTY_IF_DARK, _TUNED_PIXELS = 33.0, 13.0, 481 * 321
"""The evidence that makes a picture of that size dusty. Of 100 clean photographs from BSDS, about 2 reach it."""
_SMALLEST_AREA = 0.5
"""A picture with less than this share of those pixels needs no less evidence."""
_WORTH_A_WORD = 0.55
"""From this share of the needed evidence on, the marks are reported, and left."""
_CLUTTER, _CERTAIN = (0.03, 0.25), 4.0
"""Over this range of clutter around a mark, the log-odds that it needs rise to this."""
_USUAL, _BEYOND_DOUBT = 0.9, 5.0
"""A mark needs 1 more for each doubling of its energy past this quantile of the scan's marks, up to this in all."""
_LONG, _CRACK = 0.1, 2.0
"""A crack is bold by its length alone. Past this share of the picture's longer side, a mark needs this at most."""
_DARK, _RESTLESS = 3.0, 0.03
"""A dark mark needs so much more in surroundings of this unrest, where it may be a spire, a mast or a twig."""
_UNLIKE_THE_DUST = 2.5
"""A mark needs so much more if its scale, shade or shape is not that of the marks that make the picture dusty."""
_FEW_SPECKS = 0.25
"""If specks give less than this share of the evidence, the damage is cracks, and a speck may well be a button."""
_SHORTEST_WIRE, _TAUT, _ALONG_THE_FILM = 16, 0.015, 0.05
"""A line may be rigging from this length on and up to this bend. A camera's scratches have at most this slant."""
_FOUND_ALREADY = 0.2
"""A coarse mark is dropped if this share of it was judged at finer scales, which outline it better."""
_NOTABLE = 0.5
"""Likely marks that are left are reported if they have this share of the energy of those that are filled."""
_NIGHT, _MOST_AT_NIGHT, _FEWEST_HAIRS, _FEWEST_STARS = 0.3, 0.7, 0.08, 3
"""Light marks may be stars if this share of them is on a ground so dark, and fewer than this of those are long."""


class VisibleMarks(NamedTuple):
    marks: list[Mark]
    confidence: float
    doubt: str | None = None
    """Why the marks should be left, to follow "because"."""
    passed_over: Sequence[Mark] = ()
    """Likely marks that are not among those, where they are much of the damage."""


class _Group(NamedTuple):
    """The marks of one scale and shade. A negative's dust is light and a slide's is dark, so they are judged apart."""

    factor: int
    light: bool

    @classmethod
    def of(cls, mark: Mark) -> "_Group":
        return cls(mark.factor, mark.is_light)


def judged(scales: dict[int, list[Mark]], size: tuple[int, ...]) -> VisibleMarks:
    """Every photograph has details that look like dust, so a group must have many sure marks or a few plain ones."""
    groups = {
        _Group(factor, light): [mark for mark in marks if mark.is_light == light]
        for factor, marks in scales.items()
        for light in (True, False)
    }
    weights = {group: _evidence(marks, size, group) for group, marks in groups.items()}
    heaviest = max(weights, key=weights.__getitem__)
    confidence = weights[heaviest] / (1 + weights[heaviest])
    lights = _sure(groups[max((each for each in groups if each.light), key=weights.__getitem__)])
    stars = _may_be_stars(lights)
    candidates = [mark for mark in chain(*scales.values()) if not (stars and mark.is_light)]
    dusty = {each.light: each for each in reversed(groups) if weights[each] >= 1 and not (stars and each.light)}
    plain = [
        mark
        for factor in scales
        for mark in plain_marks([each for each in candidates if each.factor == factor], _area(size, factor))
    ]
    if dusty or plain:
        own = [mark for group in dusty.values() or [_Group.of(plain[0])] for mark in groups[group]]
        usual = _usual_energies(_sure(own) if dusty else plain)
        like_the_dust = {(group, line) for group in dusty.values() for line in _shapes(groups[group], size, group)}
        likely = [
            mark
            for mark in (candidates if dusty else own)
            if mark.strength - _UNLIKE_THE_DUST * ((_Group.of(mark), mark.is_line) not in like_the_dust)
            >= _needed(mark, usual[mark.is_line], max(size))
        ]
        found, rest = _filled_and_left(likely + plain, own, candidates, size)
        notable = sum(mark.energy for mark in rest) > _NOTABLE * sum(mark.energy for mark in found)
        return VisibleMarks(found, max(confidence, 0.5), passed_over=rest if notable else ())
    if weights[heaviest] < _WORTH_A_WORD:
        lines = [mark for mark in candidates if mark.strength > _CERTAIN and _is_long(mark, max(size))]
        return VisibleMarks([], confidence, passed_over=[mark for mark in lines if mark.factor == lines[0].factor])
    if stars and heaviest.light:
        return VisibleMarks(lights, min(confidence, 0.5), "they could as well be stars or distant lights")
    return VisibleMarks(_sure(groups[heaviest]), confidence, "so few could as well be a part of the picture")


def _filled_and_left(
    likely: list[Mark], own: list[Mark], every: list[Mark], size: tuple[int, ...]
) -> tuple[list[Mark], list[Mark]]:
    """Of the likely marks, each place's finest unless it is rigging, and of the dust's own group the sure others."""
    found, taken, spared = [], np.zeros(size, bool), np.zeros(size, bool)
    for mark in filter(_may_be_rigging, every):
        spared[mark.at_full_size(size)] |= mark.strength >= _SURE
    for mark in sorted(likely, key=lambda mark: mark.factor):
        place = mark.at_full_size(size)
        is_spared = _may_be_rigging(mark) or (mark.factor > 1 and spared[place].mean() >= _FOUND_ALREADY)
        if not is_spared and taken[place].mean() < _FOUND_ALREADY:
            taken[place] = True
            found.append(mark)
    sure = (mark for mark in own if mark.strength > _CRACK)
    return found, [mark for mark in sure if taken[mark.at_full_size(size)].mean() < _FOUND_ALREADY]


def _sure(marks: list[Mark]) -> list[Mark]:
    return [mark for mark in marks if mark.strength > _SURE]


def _area(size: tuple[int, ...], factor: int) -> float:
    return math.prod(size) / factor**2 / _TUNED_PIXELS


def _is_long(mark: Mark, side: int) -> bool:
    return mark.length * mark.factor > _LONG * side


def _shapes(marks: list[Mark], size: tuple[int, ...], group: _Group) -> tuple[bool, ...]:
    """The values of `is_line` that a dusty group's damage has."""
    of_specks = _evidence([mark for mark in marks if not mark.is_line], size, group)
    return (True,) if of_specks < _FEW_SPECKS * _evidence(marks, size, group) else (True, False)


def _usual_energies(marks: list[Mark]) -> dict[bool, float]:
    """Of specks and of lines. Beside a crack, a highlight would not count as bold."""
    energies = {line: [mark.energy for mark in marks if mark.is_line == line] for line in (False, True)}
    return {line: float(np.quantile(own or energies[not line], _USUAL)) for line, own in energies.items()}


def _needed(mark: Mark, usual: float, side: int) -> float:
    """A mark amid detail, or far bolder than the scan's others, is often a highlight, and its fill does most harm."""
    doublings = math.log2(max(1, mark.energy / max(usual, 1e-6)))
    most = _CRACK if _is_long(mark, side) else _BEYOND_DOUBT
    dark = _DARK * (not mark.is_light and mark.unrest > _RESTLESS)
    return min(most, float(np.interp(mark.clutter, _CLUTTER, (_SUSPECT, _CERTAIN))) + doublings + dark)


def _evidence(marks: list[Mark], size: tuple[int, ...], group: _Group) -> float:
    """1 is enough. Dust falls all over, while spray or daisies keep to their part, so each cell's say is limited."""
    cells, sides = np.zeros((_CELLS, _CELLS)), np.array(size)[:, None] / group.factor
    for mark in (mark for mark in _sure(marks) if not _may_be_rigging(mark)):
        rows, columns = (mark.pixels * _CELLS // sides).astype(int)
        np.add.at(cells, (rows, columns), (mark.strength - _SURE) * max(1, mark.length / _SPECK) / len(rows))
    # Details that look like dust grow in number with the pixels, and dust does not.
    area, enough = max(_SMALLEST_AREA, _area(size, group.factor)), _DUSTY_IF_LIGHT if group.light else _DUSTY_IF_DARK
    return float(np.minimum(cells / max(math.sqrt(area), area / 4), _MOST_PER_CELL).sum()) / enough


def _may_be_rigging(mark: Mark) -> bool:
    """A straight line is a scratch only if it is light, and runs along the film or is as sure as a crack."""
    if not mark.is_line or mark.length < _SHORTEST_WIRE or mark.bend > _TAUT:
        return False
    return not mark.is_light or (mark.slant > _ALONG_THE_FILM and mark.strength < _CRACK)


def _may_be_stars(lights: list[Mark]) -> bool:
    """Dust falls anywhere, and some of it is hairs."""
    at_night = [mark for mark in lights if mark.ground < _NIGHT]
    hairs = sum(mark.is_line for mark in at_night)
    return len(at_night) > max(_FEWEST_STARS, _MOST_AT_NIGHT * len(lights)) and hairs < _FEWEST_HAIRS * len(at_night)
