"""A dye's curve: points (scanned, restored) on [0, 1], joined by a monotone cubic (PCHIP)."""

import numpy as np
import torch
from torch import Tensor

from pipeline.inverse.estimators.base import Finding

DYES = ("cyan", "magenta", "yellow")
"""They absorb red, green and blue, so each has the curve of that channel."""
_FLATTEST, _STEEPEST = 0.15, 8.0
"""Limits on a curve's slope, so that no tones merge, and no grain is raised into colour."""
_MARGIN = 0.004
"""The room kept at each end of the scale for the tones beyond the points that were estimated."""
_STRIP = 1 << 20
"""About so many pixels are converted at a time."""


def whole_curve(scanned: np.ndarray, restored: np.ndarray) -> list[list[float]]:
    """Evenly spaced points of a curve, carried on to both ends of the scale with a toe and a shoulder."""
    spacing = scanned[1] - scanned[0]
    rises = np.diff(restored.clip(0, 1)).clip(_FLATTEST * spacing, _STEEPEST * spacing)
    levels = np.concatenate([[0], rises.cumsum()])
    levels += np.median(restored - levels)
    ends = levels[[0, -1]].clip(min(_MARGIN, scanned[0]), max(1 - _MARGIN, scanned[-1]))
    levels = np.interp(levels, levels[[0, -1]], ends)
    toe = _run_out(scanned[0], levels[0], rises[0] / spacing)
    shoulder = _run_out(1 - scanned[-1], 1 - levels[-1], rises[-1] / spacing)
    points = np.array([*toe, *zip(scanned, levels, strict=True), *((1 - x, 1 - y) for x, y in shoulder[::-1])]).round(4)
    points = points.clip(0, 1)
    return points[np.unique(points[:, 0], return_index=True)[1]].tolist()


def _run_out(x: float, y: float, slope: float) -> list[tuple[float, float]]:
    """The points below (x, y). They fall off exponentially, and end in black unless that would take a step."""
    reach = y / slope
    tail = [(x - far * reach, y * np.exp(-far)) for far in (2.5, 1) if far * reach < 0.8 * x]
    return [(0, max(0, y - 3 * slope * x)), *tail]


def undo_fading(picture: Tensor, finding: Finding, white: int | None = None) -> None:
    """Put a CPU picture (3, H, W) through the finding's curves, in place and in its own depth, unless it is left."""
    from scipy.interpolate import PchipInterpolator

    if finding.left:
        return
    floats = picture.is_floating_point()
    largest = 65535 if floats else torch.iinfo(picture.dtype).max
    white = largest if floats else white or largest
    levels = np.arange(largest + 1) / white
    for plane, dye in zip(picture, DYES, strict=True):
        table = PchipInterpolator(*np.array(finding.measures["curves"][dye]).T)(levels.clip(0, 1))
        change = torch.from_numpy(table - levels)
        for strip in plane.split(max(1, _STRIP // plane.shape[1])):
            if floats:
                # Values beyond [0, 1] keep their excess.
                place = strip.double().nan_to_num().clamp(0, 1) * largest
                below = place.long().clamp_max(largest - 1)
                strip += change[below].lerp(change[below + 1], place - below).to(strip.dtype)
            else:
                samples = strip.numpy()
                samples[:] = (table * white).round().astype(samples.dtype)[samples]
