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
    """The highest score of its pixels."""
    length: float
    width: float
    """The diameter of the largest disc in it. Like the length, it is in reduced pixels."""
    ground: float
    """The brightness around it."""
    contrast: float
    """How much brighter than that it is."""
    counts: bool
    """Of the parts of a mark that windows divide, one counts."""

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
        rows, columns = (slice(max(0, each.start - 3), each.stop + 3) for each in boxes[label - 1])
        own = labels[rows, columns] == label
        pixels = np.array(np.nonzero(own)) + np.array([[rows.start], [columns.start]])
        kept = ((pixels >= low) & (pixels < high)).all(axis=0)
        if kept.any():
            ground = float(np.median(grey[rows, columns]))
            yield Mark(
                (pixels[:, kept] + origin).astype(np.int32),
                factor,
                strength=float(score[rows, columns][own].max()),
                length=float(np.hypot(*np.ptp(pixels, axis=1))) + 1,
                width=2 * float(ndimage.distance_transform_edt(np.pad(own, 1)).max()) - 1,
                ground=ground,
                contrast=float(grey[rows, columns][own].mean()) - ground,
                counts=bool(kept[0]),
            )
