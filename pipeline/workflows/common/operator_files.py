"""A kernel or a mask that the user gives as a file."""

import hashlib
from collections.abc import Mapping
from contextlib import closing
from functools import partial

import numpy as np
from scipy import ndimage

from pipeline.data.images.codec import decode, decode_pages, read_array, read_image
from pipeline.data.images.page import MAX_FLOAT_PIXELS, check_size
from pipeline.data.images.transforms import to_floats, with_channels
from pipeline.data.storage.location import Location
from pipeline.errors import BadRow, Refused

KERNEL = "For operator.kind=blur: a .npy file, or an image scaled to sum to 1."

_ONE_TONE = 0.1
"""Greys are one tone if they differ by less than this share of the brightest, or of white."""
_LIGHT_GROUND = 0.6
"""The ground is light if the corners and the border, on average, lie this far up the image's range."""
_EVEN, _BLACK = 0.04, 0.01
"""As shares of the range: how far an even ground may vary, and up to where it is black."""
_SUM_TOLERANCE = 0.01


def read_given(key: str, place: str) -> np.ndarray:
    file = Location.parse(place, key)
    if not file.is_file():
        raise Refused(f"{key} {file} does not exist, or is not a file. Check its spelling.")
    array = key == "kernel" and file.name.lower().endswith(".npy")
    try:
        if key == "mask":
            return (with_channels(decode(read_image(file)), 1)[0] < 0.5).astype(np.float32)
        values = read_array(file) if array else _trace(read_image(file))
    except BadRow as error:
        raise Refused(f"{key} {file} cannot be read: {error}") from error
    return values if array else values / max(values.sum(), 1e-12)


def _trace(content: bytes) -> np.ndarray:
    """How much ink each pixel of a drawn kernel has, whether its ground is dark, light or transparent."""
    with closing(decode_pages(content, partial(check_size, limit=MAX_FLOAT_PIXELS))) as pages:  # type: ignore[type-var]
        page = next(pages)
    grey = with_channels(to_floats(page.pixels), 1)[0]
    if page.extra is not None and page.kinds[0] and np.ptp(alpha := to_floats(page.extra[0])):
        return alpha * _shade(grey, alpha > alpha.max() / 2)
    low, high = grey.min(), grey.max()
    if high - low <= _ONE_TONE * high:
        return grey
    border = np.concatenate([grey[0], grey[-1], grey[:, 0], grey[:, -1]])
    # A trace that is cropped tightly may take up most of the border, or two of the corners, but not both.
    light = (border.mean() + grey[[0, 0, -1, -1], [0, -1, 0, -1]].mean()) / 2 > low + _LIGHT_GROUND * (high - low)
    ink, border = (high - grey, high - border) if light else (grey, border)
    ground, spread = np.median(border), _EVEN * (high - low)
    # Paper, or a screen's dark grey, is much larger than the trace, and would outweigh it.
    if _BLACK * (high - low) < ground < ink.max() / 2 and np.mean(np.abs(ink - ground) <= spread) > 0.5:
        return np.where(ink - ground > spread, ink - ground, 0)
    return ink


def _shade(grey: np.ndarray, opaque: np.ndarray) -> np.ndarray:
    """On a transparent ground, ink of one tone is all alike. Shaded ink is faintest at its rim."""
    if np.ptp(grey[opaque]) < _ONE_TONE:
        return np.ones_like(grey)
    rim = opaque & ~ndimage.binary_erosion(opaque)
    lighter = grey[rim].mean() - grey[opaque].mean()
    if abs(lighter) < 1e-4:
        # A thin line is all rim. Its ink is then black or white, whichever it comes nearer to.
        lighter = 1 - grey[opaque].max() - grey[opaque].min()
    return 1 - grey if lighter > 0 else grey


def brightness_warning(kernel: np.ndarray) -> str | None:
    """An array is used as it is given, which is seldom meant for photographs."""
    total = float(kernel.sum(dtype=np.float64))
    if abs(total - 1) <= _SUM_TOLERANCE:
        return None
    effect = "come out wrong" if total <= 0 else "come out darker" if total > 1 else "come out brighter"
    return (
        f"A kernel sums to {total:.4g}, not to 1, so the pictures that it is used on {effect}. "
        "Unless that is meant, divide the array by its sum, and restore to another output."
    )


def digests(given: Mapping[str, np.ndarray]) -> dict[str, str]:
    return {key: hashlib.sha256(repr(each.shape).encode() + each.tobytes()).hexdigest() for key, each in given.items()}
