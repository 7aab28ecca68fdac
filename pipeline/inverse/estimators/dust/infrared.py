"""Dust in a film scanner's infrared channel. Dyes let infrared through, and dust and scratches do not."""

from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import Polynomial
from scipy import fft, ndimage
from torch import Tensor

from pipeline.inverse.estimators.dust.marks import Mark, Window, marks_in, windows
from pipeline.inverse.windows import to_floats

_SAMPLES = 200
"""The picture's leak into the infrared is fitted on a grid with about this many points a side."""
_MOST_LEAK = np.log(1.6)
"""Silver and Kodachrome's cyan dye absorb infrared, so that the picture shows in it more strongly than this."""
_HOLDER = np.log(0.25)
"""The film's holder and a slide's mount pass less than this share of what clear film does."""
_BLOCK, _BLOCKS = 8, 9
"""Clear film is the median of a square of so many points a side. They are this far apart, or more in a large scan."""
_FAINTEST, _SIGMAS = 0.05, 6
"""A mark dims the infrared by this much, and by so many times its noise. Its rim needs half of that."""
_MOST_SHIFT, _PATCH, _PATCHES = 12, 256, 5
"""Infrared is often scanned in a second pass, which may lie so many pixels off. That is measured in patches."""
_MOST_SHARE = 0.15
_PLAIN, _AGREEMENT = 0.02, 0.6
"""In the picture, marks are all dark or all light. Their contrasts, cut off at this, agree by this share."""


class _Leak(NamedTuple):
    curve: Polynomial
    """From the red channel, which measures the cyan dye in a positive as in a negative, to the infrared's logarithm."""
    clear: float
    """That logarithm on clear film."""


def infrared_marks(y: Tensor, infrared: Tensor, white: int | None) -> list[Mark] | None:
    """None if the channel is of no use: it is blank, the picture shows in it, or its marks are not in the picture."""
    size = tuple(y.shape[1:])
    if infrared.shape != size or (leak := _leak(y, infrared, white)) is None:
        return None
    shift, block = _shift(y, infrared, white), max(_BLOCK, max(size) // 400)
    marks: list[Mark] = []
    for window in windows(size):
        rows, columns = (
            (np.arange(span.start, span.stop) + step).clip(0, side - 1)
            for span, step, side in zip(window.seen, shift, size, strict=True)
        )
        passed = _log(torch.from_numpy(infrared.numpy()[np.ix_(rows, columns)]))
        marks += _marks(window, passed, _floats(y[:, *window.seen], white), leak, block)
    contrasts = np.array([mark.contrast for mark in marks]).clip(-_PLAIN, _PLAIN)
    too_many = sum(mark.pixels.shape[1] for mark in marks) > _MOST_SHARE * infrared.numel()
    return None if too_many or abs(contrasts.sum()) < _AGREEMENT * np.abs(contrasts).sum() else marks


def _floats(samples: Tensor, white: int | None = None) -> np.ndarray:
    return to_floats(samples, white).float().nan_to_num().clamp(0, 1).numpy()


def _log(infrared: Tensor) -> np.ndarray:
    return np.log(_floats(infrared).clip(1e-4))


def _leak(y: Tensor, infrared: Tensor, white: int | None) -> _Leak | None:
    down, across = (1 + side // _SAMPLES for side in infrared.shape)
    passed, red = _log(infrared[::down, ::across]), _floats(y[0, ::down, ::across], white)
    # A drawn selection or an opaque alpha has one value nearly all over, which nothing that was scanned has.
    if np.mean(passed == np.median(passed)) > 0.9:
        return None
    # Dust shows in both, and would pass for a leak. Medians take it out, and keep a monotonic relation.
    passed, red = ndimage.median_filter(passed, 5), ndimage.median_filter(red, 5)
    clear = float(np.quantile(passed, 0.95))
    film = passed > clear + _HOLDER
    low, high = np.quantile(red[film], [0.01, 0.99]) + np.array([-0.01, 0.01])
    powers = np.polynomial.polynomial.polyvander((2 * red[film].clip(low, high) - low - high) / (high - low), 3)
    curve = Polynomial(np.linalg.lstsq(powers, passed[film], rcond=1e-3)[0], domain=(low, high))
    return None if np.ptp(curve(red[film].clip(low, high))) > _MOST_LEAK else _Leak(curve, clear)


def _shift(y: Tensor, infrared: Tensor, white: int | None) -> tuple[int, int]:
    """From a pixel of the picture to its place in the infrared: where their dust and the leak correlate best."""
    corners = (np.linspace(0, max(0, side - _PATCH), min(_PATCHES, 1 + side // _PATCH)) for side in infrared.shape)
    spectra = []
    for top, left in product(*(each.astype(int) for each in corners)):
        place = slice(top, top + _PATCH), slice(left, left + _PATCH)
        planes = _floats(infrared[place]), _floats(y[0][place], white)
        ours, theirs = (fft.rfft2(ndimage.gaussian_laplace(each, 1), (_PATCH, _PATCH)) for each in planes)
        spectra.append(ours * theirs.conj())
    steps = np.arange(-_MOST_SHIFT, _MOST_SHIFT + 1)
    correlation = np.abs(fft.irfft2(sum(spectra)))[np.ix_(steps, steps)]
    # Along a scratch all shifts are equal, and the smallest is taken.
    correlation *= 1 - 0.01 * np.hypot(steps[:, None], steps)
    if correlation.max() <= 7 * np.median(correlation):
        return 0, 0
    down, across = np.unravel_index(correlation.argmax(), correlation.shape)
    return int(steps[down]), int(steps[across])


def _marks(window: Window, passed: np.ndarray, picture: np.ndarray, leak: _Leak, block: int) -> list[Mark]:
    def spread(blocks: np.ndarray) -> np.ndarray:
        return blocks.repeat(block, 0).repeat(block, 1)[: passed.shape[0], : passed.shape[1]]

    passed, leaked = (
        ndimage.gaussian_filter(each, 0.6) for each in (passed, leak.curve(picture[0].clip(*leak.curve.domain)))
    )
    holder = ndimage.median_filter(passed[::block, ::block], _BLOCKS, mode="nearest") < leak.clear + _HOLDER
    film = ~spread(ndimage.maximum_filter(holder, _BLOCKS))
    if not film.any():
        return []
    dimmed = spread(ndimage.median_filter((passed - leaked)[::block, ::block], _BLOCKS)) + leaked - passed
    least = max(_FAINTEST, _SIGMAS * 1.48 * float(np.median(np.abs(dimmed[film][::7]))))
    # Infrared comes to another focus, so an edge of the picture is allowed the leak of its darker side.
    beyond_leak = dimmed - leaked + ndimage.minimum_filter(leaked, 3)
    # Nor is the leak known of small details that are darker or lighter than all else.
    unusual = np.abs(picture[0] - picture[0].clip(*leak.curve.domain)) > 0.02
    beyond_leak -= 2 * np.ptp(leak.curve.linspace()[1]) * ndimage.binary_dilation(unusual)
    suspect = film & (dimmed > least / 2)
    return list(marks_in(window, 1, suspect, beyond_leak, least, picture.mean(axis=0)))
