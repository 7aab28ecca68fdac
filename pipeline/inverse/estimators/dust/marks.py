"""Marks, the connected patches of suspect pixels, and the windows in which a large scan is searched for them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from pipeline.inverse.windows import to_floats

SIDE, MARGIN = 896, 64
_STRIP_PIXELS = 2**22
_AROUND, _WIDEST_HALO, _FAINTEST_HALO = 6, 2, 0.015
_FAR, _GRAIN = 20, 5


class Window(NamedTuple):
    """Rows and columns of a picture that may have been reduced."""

    seen: tuple[slice, slice]
    kept: tuple[slice, slice]
    """Counted from the start of what is seen. Every pixel is kept by one window."""


@dataclass(frozen=True, slots=True)
class Mark:
    pixels: np.ndarray
    """(2, N): rows and columns, in a picture that is reduced by `factor`."""
    factor: int
    strength: float
    """The mean score of its surest quarter. The highest would favour a long mark, such as a rope, by chance."""
    length: float
    width: float
    """The diameter of the largest disc in it. Like the length, it is in reduced pixels."""
    bend: float
    """Its root mean square distance from a straight line, beyond what its thickness gives, over its length."""
    slant: float
    """Its angle to the nearest row or column, in radians."""
    ground: float
    """The brightness around it."""
    clutter: float
    """The standard deviation of that brightness."""
    unrest: float
    """The standard deviation of the brightness farther around, without its grain and without other marks."""
    contrast: float
    """How much brighter than its ground it is."""
    counts: bool
    """Of the parts of a mark that windows divide, one counts."""

    @property
    def energy(self) -> float:
        """About the sum of squares by which its fill would change the picture."""
        return self.pixels.shape[1] * (self.factor * self.contrast) ** 2

    @property
    def is_line(self) -> bool:
        return self.length > 4 * self.width + 6

    @property
    def is_light(self) -> bool:
        return self.contrast > 0

    def at_full_size(self, size: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """An index into the picture itself."""
        within = np.arange(self.factor)
        rows, columns = self.pixels[:, :, None, None] * self.factor
        rows, columns = rows + within[:, None], columns + within
        return rows.clip(0, size[0] - 1), columns.clip(0, size[1] - 1)


def windows(size: tuple[int, ...], factor: int = 1) -> Iterator[Window]:
    def spans(length: int) -> Iterator[tuple[slice, slice]]:
        for start in range(0, length, SIDE):
            first = max(0, start - MARGIN)
            yield slice(first, min(length, start + SIDE + MARGIN)), slice(start - first, start - first + SIDE)

    for rows, columns in product(*(spans(-(-side // factor)) for side in size)):
        yield Window((rows[0], columns[0]), (rows[1], columns[1]))


def reduced(y: Tensor, window: Window, factor: int, white: int | None, device: torch.device) -> Tensor:
    """What the window sees of y (C, H, W), as floats on [0, 1] on the device. It is read in strips, to spare memory."""
    rows, columns = (slice(each.start * factor, each.stop * factor) for each in window.seen)
    part = y[:, rows, columns]
    strips = part.split(factor * max(1, _STRIP_PIXELS // (factor * part.shape[2])), dim=1)
    floats = (to_floats(strip.to(device), white).float().nan_to_num().clamp(0, 1) for strip in strips)
    return torch.cat([F.avg_pool2d(strip, factor, ceil_mode=True) for strip in floats], dim=1)


def marks_in(
    window: Window, factor: int, suspect: np.ndarray, score: np.ndarray, least: float, grey: np.ndarray
) -> Iterator[Mark]:
    """Hysteresis (Canny, 1986): the patches of `suspect` pixels in which the score reaches `least`."""
    labels, _ = ndimage.label(suspect, np.ones((3, 3)))
    boxes = ndimage.find_objects(labels)
    origin = np.array([[each.start] for each in window.seen])
    low, high = np.array([[[each.start], [each.stop]] for each in window.kept]).swapaxes(0, 1)
    for label in np.unique(labels[suspect & (score >= least)]):
        rows, columns = (slice(max(0, each.start - _FAR), each.stop + _FAR) for each in boxes[label - 1])
        own, shades = labels[rows, columns] == label, grey[rows, columns]
        distance = ndimage.distance_transform_cdt(~own, "taxicab")
        distance[suspect[rows, columns] & ~own] = _FAR + 1
        around = shades[(distance > _WIDEST_HALO) & (distance <= _AROUND)]
        ground = float(np.median(around if around.size else shades))
        pixels = np.array(np.nonzero(distance <= _halo(shades, distance))) + np.array([[rows.start], [columns.start]])
        kept = ((pixels >= low) & (pixels < high)).all(axis=0)
        if kept.any():
            bare = ~ndimage.binary_dilation(suspect[rows, columns], iterations=_WIDEST_HALO)
            far = ndimage.uniform_filter(np.where(bare, shades, ground), _GRAIN)[bare & (distance <= _FAR)]
            length, bend, slant = _course(np.array(np.nonzero(own)))
            yield Mark(
                (pixels[:, kept] + origin).astype(np.int32),
                factor,
                strength=float(np.sort(score[rows, columns][own])[own.sum() * 3 // 4 :].mean()),
                length=length,
                width=2 * float(ndimage.distance_transform_edt(np.pad(own, 1)).max()) - 1,
                bend=bend,
                slant=slant,
                ground=ground,
                clutter=float(around.std()) if around.size else 0.0,
                unrest=float(far.std()) if far.size else 1.0,
                contrast=float(shades[own].mean()) - ground,
                counts=bool(kept[0]),
            )


def _course(pixels: np.ndarray) -> tuple[float, float, float]:
    """The length, bend and slant of a mark's pixels (2, N)."""
    length = float(np.hypot(*np.ptp(pixels, axis=1))) + 1
    variances, axes = np.linalg.eigh(np.cov(pixels, bias=True))
    spread, thickness = np.sqrt(max(0, variances[0])), pixels.shape[1] / length
    return length, float(spread - thickness / 3) / length, float(np.arcsin(np.abs(axes[:, 1]).min()))


def _halo(shades: np.ndarray, distance: np.ndarray) -> int:
    """How many rings around a mark still show it. Sharpening leaves a dark one, which a fill would carry inwards."""
    rings = [shades[distance == step] for step in range(1, _WIDEST_HALO + 2)]
    if not all(ring.size for ring in rings):
        return 0
    *inner, outer = rings
    least = max(_FAINTEST_HALO, 3 * outer.std() / np.sqrt(outer.size))
    return max((step for step, ring in enumerate(inner, 1) if abs(ring.mean() - outer.mean()) > least), default=0)
