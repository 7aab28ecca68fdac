"""A bounded sample of a scan's colours, without its mount, its border, the scanner's bed or its damaged pixels."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.inverse.estimators.mount import find_print
from pipeline.inverse.windows import to_floats

TILES = 12
"""The darkest and lightest values are taken in each of so many tiles each way."""
_SIDE, _FINE_SIDE = 160, 640
"""The thumbnail has about the square of the first in pixels, or of the second if the print is a small part of it."""
_POINTS = 4
"""A thumbnail's pixel is the mean of up to so many of the scan's each way, which quietens grain and dust."""
_FEWEST = 400
"""The fewest pairs that tell anything."""
_EVEN, _LAYERS = 9 / 255, 3
"""How far a mount's colour may stray, and how many may surround each other: a border, a mount and a bed."""


class Thumbnail(NamedTuple):
    colours: np.ndarray
    """(3, h, w) on [0, 1]."""
    extremes: np.ndarray
    """(3, 2, h, w): the least and the greatest of the values behind each, but for pure black and pure white."""
    usable: np.ndarray
    """(h, w): which have any observed pixel near that range behind them."""


def sample(y: Tensor, observed: Tensor | None, white: int | None) -> tuple[np.ndarray, np.ndarray] | None:
    """Neighbouring pixels (3, 2, N) of the print's thumbnail, and its tiles' extremes. None if there are too few."""
    if (found := find_print(y, white=white)) and found.enclosed and not found.angle:
        y = y[:, found.rows, found.columns]
        observed = None if observed is None else observed[found.rows, found.columns]
    for side in (_SIDE, _FINE_SIDE):
        colours, extremes, usable = thumbnail(y, observed, white, side)
        inside = _within_mounts(colours, usable)
        if inside.mean() > 0.15:
            break
    usable &= inside & ~is_clipped(colours)
    across = np.stack([colours[:, :, :-1], colours[:, :, 1:]], axis=1)[:, :, usable[:, :-1] & usable[:, 1:]]
    down = np.stack([colours[:, 1:], colours[:, :-1]], axis=1)[:, :, usable[1:] & usable[:-1]]
    pairs = np.concatenate([across, down], axis=2)
    return (pairs, tile_extremes(extremes, usable)) if pairs.shape[2] >= _FEWEST else None


def tile_extremes(extremes: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """Each channel's least and greatest value (3, 2, T) in those tiles of the usable part that are not empty."""
    rows, columns = ((each - each.min()) * TILES // (np.ptp(each) + 1) for each in usable.nonzero())
    order = np.argsort(tiles := rows * TILES + columns, kind="stable")
    starts, values = np.unique(tiles[order], return_index=True)[1], extremes[:, :, usable][..., order]
    return np.stack([np.minimum.reduceat(values[:, 0], starts, 1), np.maximum.reduceat(values[:, 1], starts, 1)], 1)


def is_clipped(colours: np.ndarray) -> np.ndarray:
    """Which of these colours (3, ...) are pure black or pure white, as a hole or a bare scanner is."""
    return (colours.max(axis=0) < 0.5 / 255) | (colours.min(axis=0) > 254.5 / 255)


def thumbnail(y: Tensor, observed: Tensor | None = None, white: int | None = None, side: int = _SIDE) -> Thumbnail:
    step = max(1.0, (y.shape[1] * y.shape[2]) ** 0.5 / side)
    points = min(_POINTS, round(step))
    rows, columns = (np.linspace(0, n - 1, max(1, int(n / step)) * points).round().astype(int) for n in y.shape[1:])
    fine = to_floats(torch.from_numpy(y.numpy()[:, rows[:, None], columns]), white).float()
    usable = ((fine > -0.25) & (fine < 1.25)).all(dim=0)
    if observed is not None:
        usable &= torch.from_numpy(observed.numpy()[rows[:, None], columns] != 0)
    pooled = torch.nn.functional.avg_pool2d(torch.cat([fine.where(usable, 0), usable[None]]), points).numpy()
    colours = (pooled[:3] / np.maximum(pooled[3], 1e-6)).clip(0, 1)
    usable &= torch.from_numpy(~is_clipped(fine.numpy()))
    least, greatest = (
        sign * torch.nn.functional.max_pool2d((sign * fine).where(usable, -torch.inf), points).numpy()
        for sign in (-1, 1)
    )
    extremes = np.stack([least, greatest], axis=1)
    return Thumbnail(colours, np.where(np.isinf(extremes), colours[:, None], extremes).clip(0, 1), pooled[3] > 0)


def _within_mounts(colours: np.ndarray, usable: np.ndarray) -> np.ndarray:
    """Peel off each even colour that runs along much of the rim and leaves solid shapes, square, turned or oval.

    `find_print` goes by grain, which a picture may lack.
    """
    from scipy import ndimage

    inside = np.zeros(colours.shape[1:], bool)
    # The outermost pixels often hold a sliver of the film's frame.
    inside[2:-2, 2:-2] = True
    for _ in range(_LAYERS):
        rim = usable & inside & ~ndimage.minimum_filter(inside, 3)
        if not rim.any():
            break
        candidates = colours[:, rim][:, :: max(1, rim.sum() // 32)]
        near = np.abs(colours[:, rim][:, None] - candidates[..., None]).max(axis=0) < _EVEN
        best = near.mean(axis=1).argmax()
        if near[best].mean() < 0.4:
            break
        even = np.abs(colours - np.median(colours[:, rim][:, near[best]], axis=1)[:, None, None]).max(axis=0) < _EVEN
        prints = _solid_shapes(ndimage.binary_fill_holes(usable & inside & ~even))
        if prints is None:
            break
        inside &= ndimage.minimum_filter(prints, 5)
    return inside


def _solid_shapes(region: np.ndarray) -> np.ndarray | None:
    """Its large parts, filled out. None if they are ragged, as a subject against a plain background is."""
    from scipy import ndimage

    labels, count = ndimage.label(ndimage.maximum_filter(ndimage.minimum_filter(region, 3), 3))
    if not count:
        return None
    sizes = np.bincount(labels.ravel())[1:]
    large = np.flatnonzero(sizes >= sizes.max() / 5)
    filled = np.zeros_like(region)
    for label in large + 1:
        part = labels == label
        for axis in (0, 1):
            before = np.maximum.accumulate(part, axis)
            filled |= before & np.flip(np.maximum.accumulate(np.flip(part, axis), axis), axis)
    return filled if sizes[large].sum() >= 0.9 * filled.sum() else None
