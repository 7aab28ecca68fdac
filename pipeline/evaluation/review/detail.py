"""The part of a picture that best shows what its restoration did, at full size."""

from math import ceil

import numpy as np

from pipeline.data.images.transforms import resized, to_floats, with_channels

HEIGHT, WIDTH = 384, 512
_MOST_PLACES = 12
"""Along each side, so many places are compared at most."""


def telling_part(before: np.ndarray, after: np.ndarray) -> tuple[slice, slice]:
    """Where there is most detail, and most has changed. The pictures are in their own depth."""

    def starts(side: int, wanted: int) -> list[int]:
        count = min(_MOST_PLACES, 2 * side // wanted + 1)
        return sorted({round(each) for each in np.linspace(0, max(0, side - wanted), count)})

    def interest(part: tuple[slice, slice]) -> float:
        old, new = (image[:, ::2, ::2] for image in _pair(before, after, part))
        return float(np.sqrt(np.square(old - new).mean()) * np.abs(np.diff(new)).sum())

    down, across = starts(after.shape[1], HEIGHT), starts(after.shape[2], WIDTH)
    return max(((slice(top, top + HEIGHT), slice(left, left + WIDTH)) for top in down for left in across), key=interest)


def _pair(before: np.ndarray, after: np.ndarray, part: tuple[slice, slice]) -> tuple[np.ndarray, np.ndarray]:
    """A part of the result, and the same part of the original at that size, as floats."""
    new, scale = to_floats(after[:, *part]), before.shape[1] / after.shape[1]
    (top, left), (height, width) = (each.start * scale for each in part), new.shape[1:]
    old = to_floats(before[:, int(top) : ceil(top + height * scale), int(left) : ceil(left + width * scale)])
    if old.shape[1:] != (height, width) or scale != 1:
        right, bottom = min(old.shape[2], left % 1 + width * scale), min(old.shape[1], top % 1 + height * scale)
        old = resized(old, height, width, (left % 1, top % 1, right, bottom))
    return with_channels(old, len(new)), new


def detail(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """That part of the original above the same part of the result, as floats."""
    return np.concatenate(_pair(before, after, telling_part(before, after)), axis=1)
