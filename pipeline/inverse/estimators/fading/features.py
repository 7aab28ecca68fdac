"""Statistics of a picture's colours, from which the network judges its dyes.

The picture is given as pairs of neighbouring pixels (B, 3, 2, N), and as the least and greatest values in its tiles
(B, 3, 2, T), on [0, 1]. Three kinds of evidence are drawn from them. Blacks and whites should be neutral. Shading
changes each dye's density alike under light of any colour, so edges show how much of each dye is left. And a monochrome
print's colour is a function of its brightness.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

_LEVELS = (0.001, 0.01, 0.04, 0.12, 0.3, 0.5, 0.7, 0.88, 0.96, 0.99, 0.999)
_ZONES = (0, 0.015, 0.08, 0.25, 0.5, 0.75, 0.92, 0.985, 1)
"""Tonal zones, as shares of the pixels in order of brightness."""
_RANKS = (0, 0.02, 0.08, 0.25, 0.5)
"""Shares of the tiles, from the one with the most extreme value."""
_OPPONENT = np.array([[1 / 3, 1 / 3, 1 / 3], [1, -1, 0], [0, -1, 1]], np.float32)
_HUES = np.array([[1, -1, 0], [0, -1, 1], [1, 0, -1], [0.5, -1, 0.5]], np.float32)
_NARROWEST = 0.02


class Description(NamedTuple):
    features: np.ndarray
    """(B, F). Changing them means training the network again."""
    ends: np.ndarray
    """(B, 3, 2): each channel's first and last percentile, between which its curve is estimated."""
    colourfulness: np.ndarray
    """(B,): nine pixels in ten lie this near to a toned monochrome print's colours, as a share of the tonal range."""


def describe(pairs: np.ndarray, extremes: np.ndarray) -> Description:
    levels = _quantiles(pairs.reshape(len(pairs), 3, -1), _LEVELS)
    low = levels[..., 1:2]
    span = np.maximum(levels[..., -2:-1] - low, _NARROWEST)
    first, second = pairs[:, :, 0], pairs[:, :, 1]
    stretched, other = (np.clip((each - low) / span, -0.2, 1.2) for each in (first, second))
    colourfulness, departures = _departures(stretched, other, span)
    groups = [
        _OPPONENT @ levels,
        _OPPONENT @ np.log(np.concatenate([levels[..., [1, 3, 5, 9]] + 0.03, span], axis=2)),
        _OPPONENT @ np.clip((levels[..., [0, 2, 3, 4, 5, 6, 7, 8, 10]] - low) / span, -0.3, 1.3),
        _quantiles(_HUES @ stretched, (0.02, 0.15, 0.5, 0.85, 0.98)),
        _quantiles(_HUES @ first, (0.02, 0.15, 0.5, 0.85, 0.98)),
        *_zones(stretched, other, low, span),
        *_edges(first, second),
        *departures,
        *_extremes(extremes, levels),
    ]
    features = np.concatenate([each.reshape(len(pairs), -1) for each in groups], axis=1)
    return Description(features.astype(np.float32), np.concatenate([low, low + span], axis=2), colourfulness)


def _quantiles(values: np.ndarray, levels: tuple[float, ...]) -> np.ndarray:
    return np.sort(values)[..., (np.array(levels) * values.shape[-1]).astype(int)]


def _extremes(extremes: np.ndarray, levels: np.ndarray) -> list[np.ndarray]:
    """The deepest shadows and the brightest glints, and the densities of other tones above the film's clearest part.

    These are nearer to neutral than any percentile of a thumbnail. Several ranks are given, as dust may hold the first.
    """
    blacks = _quantiles(extremes[:, :, 0], _RANKS)
    whites = -_quantiles(-extremes[:, :, 1], _RANKS)
    tones = np.concatenate([blacks, levels[..., [2, 5, 8]]], axis=2)
    densities = np.log((whites[..., 1:2] + 0.02) / (tones + 0.02)).clip(0)
    gaps = [np.log(np.abs(np.diff(each)) + 0.004) for each in (blacks, whites)]
    return [_OPPONENT @ each for each in (blacks, whites, np.log(densities + 0.1), *gaps)]


def _zones(stretched: np.ndarray, other: np.ndarray, low: np.ndarray, span: np.ndarray) -> list[np.ndarray]:
    """In each tonal zone: the mean colour, the spread of colours, and each channel's local contrast."""
    count = stretched.shape[2]
    order = np.argsort((stretched + other).sum(axis=1))
    zone = np.zeros((count, len(_ZONES) - 1), np.float32)
    for index, (start, stop) in enumerate(pairwise(int(each * count) for each in _ZONES)):
        zone[start:stop, index] = 1 / (stop - start)
    rank = np.empty_like(order)
    np.put_along_axis(rank, order, np.arange(count), axis=1)
    weights, middle = zone.take(rank, axis=0), (stretched + other) / 2
    mean = middle @ weights
    spread = np.sqrt(np.maximum((_HUES[:3] @ middle) ** 2 @ weights - (_HUES[:3] @ mean) ** 2, 0))
    contrast = np.log(np.abs(stretched - other) @ weights + 0.004)
    return [_OPPONENT @ mean, _OPPONENT @ (low + span * mean), np.log(spread + 0.01), _OPPONENT @ contrast]


def _edges(first: np.ndarray, second: np.ndarray) -> list[np.ndarray]:
    """Across the stronger edges: the ratios of the channels' steps, in intensity and in density, and the colours."""
    strength = np.abs(first - second).sum(axis=1)
    strong = np.argsort(strength)[:, None, -strength.shape[1] // 3 :]
    first, second = (np.take_along_axis(each, strong, axis=2) for each in (first, second))
    steps = (first - second, np.log((first + 0.02) / (second + 0.02)))
    ratios = [_quantiles(_HUES[:3] @ np.log(np.abs(each) + 0.002), (0.15, 0.35, 0.5, 0.65, 0.85)) for each in steps]
    colours = [_quantiles(_OPPONENT @ each(first, second), (0.2, 0.5, 0.8)) for each in (np.minimum, np.maximum)]
    return [*(np.tanh(each) for each in ratios), *colours]


def _departures(stretched: np.ndarray, other: np.ndarray, span: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """How far colours lie from the best toning curve, and how much of that changes at edges, as a stain does not."""
    scale = span / span.mean(axis=1, keepdims=True)
    both = [_OPPONENT @ (scale * (each - 0.5)) for each in (stretched, other)]
    powers = [np.stack([np.ones_like(t := each[:, 0]), t, t * t, t * t * t], axis=1) for each in both]
    weights = np.ones_like(both[0][:, :1])
    for _ in range(3):
        weighted = powers[0] * weights
        normal = weighted @ powers[0].mT + 1e-3 * np.eye(4, dtype=np.float32)
        toning = np.linalg.solve(normal, weighted @ both[0][:, 1:].mT).mT
        residual = both[0][:, 1:] - toning @ powers[0]
        distance = np.abs(residual).sum(axis=1)
        weights = 0.01 / (distance[:, None] + 0.005)
    change = np.abs(residual - both[1][:, 1:] + toning @ powers[1]).sum(axis=1)
    step = np.abs(both[0][:, 0] - both[1][:, 0])
    sizes = _quantiles(np.stack([distance, change, step], axis=1), (0.25, 0.5, 0.75, 0.9, 0.98))
    at_edges = [(each * step).sum(axis=1) / ((step * step).sum(axis=1) + 1e-6) for each in (distance, change)]
    across = np.abs(_HUES[:, [0, 2]] @ residual).mean(axis=2)
    return sizes[:, 0, 3], [np.log(each + 0.002) for each in (sizes, *at_edges, across)]
