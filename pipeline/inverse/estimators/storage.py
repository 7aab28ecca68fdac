"""What a file's samples hold, where that is less than its format says: fewer bits, or grey in three channels."""

from collections.abc import Iterator

import numpy as np

_DEPTHS = (8, 10, 12, 14)
_STRIP_PIXELS = 2**18
_MOST_APART, _MEAN_APART = 2 / 255, 0.5 / 255
"""A lossy codec's rounding sets the channels of a grey pixel this far apart: at most, and on average."""


def white_level(pixels: np.ndarray, observed: np.ndarray | None) -> tuple[int, bool] | None:
    """For 16-bit samples (C, H, W) that fit in fewer bits: white in so many, and whether the picture reaches it."""
    if pixels.dtype != np.uint16:
        return None
    brightest = 0
    for strip in _strips(pixels, observed):
        brightest = max(brightest, int(strip.max(initial=0)))
        if brightest >> _DEPTHS[-1]:
            return None
    white = next(2**bits - 1 for bits in _DEPTHS if not brightest >> bits)
    return white, brightest == white


def is_grey(pixels: np.ndarray, observed: np.ndarray | None, white: int | None, exactly: bool = False) -> bool:
    """Whether an RGB picture (C, H, W) has equal channels: `exactly`, or but for rounding."""
    if len(pixels) != 3:
        return False
    total, white = 0.0, white or (1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max)
    for red, green, blue in _strips(pixels, observed):
        apart = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
        if not apart.max(initial=0) <= (0 if exactly else _MOST_APART * white):
            return False
        total += float(apart.sum(dtype=np.float64)) if apart.any() else 0
    return total <= _MEAN_APART * white * pixels[0].size


def _strips(pixels: np.ndarray, observed: np.ndarray | None) -> Iterator[np.ndarray]:
    """Masked pixels are black in them. Most pictures are decided by their first strip."""
    rows = max(1, _STRIP_PIXELS // pixels.shape[2])
    for top in range(0, pixels.shape[1], rows):
        strip = pixels[:, top : top + rows]
        yield strip if observed is None else np.where(observed[top : top + rows], strip, 0)
