"""Channels, sizes and layouts of images: float32 arrays (C, H, W) on [0, 1], with one channel or three."""

import math

import numpy as np
from PIL import Image

from pipeline.errors import BadRow

_REC_601_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_GAP = 2
_MOST_SHOWN = 4


def white_of(samples: np.ndarray) -> int:
    """The value that stands for 1 in an array of floats, uint8 or uint16."""
    return 1 if samples.dtype.kind == "f" else np.iinfo(samples.dtype).max


def to_floats(samples: np.ndarray) -> np.ndarray:
    """An array in its own depth as contiguous intensities."""
    return np.divide(samples, white_of(samples), dtype=np.float32, order="C")


def with_channels(image: np.ndarray, channels: int) -> np.ndarray:
    """Grey as RGB by repeating it, or RGB as grey by its luma."""
    if len(image) == channels:
        return image
    if (len(image), channels) == (1, 3):
        return np.repeat(image, 3, axis=0)
    if (len(image), channels) == (3, 1):
        return np.einsum("c,chw->hw", _REC_601_LUMA, image)[None]
    raise BadRow(f"an image of {len(image)} channels cannot be given {channels}: only 1 and 3 convert")


def sides(size: int | tuple[int, int]) -> tuple[int, int]:
    """Height and width."""
    return (size, size) if isinstance(size, int) else size


def fit(image: np.ndarray, size: int | tuple[int, int]) -> np.ndarray:
    """The largest central part with the proportions of `size`, resized to it with antialiasing."""
    (height, width), (new_height, new_width) = image.shape[1:], sides(size)
    if (height, width) == (new_height, new_width):
        return image
    down, across = min(height, width * new_height / new_width), min(width, height * new_width / new_height)
    top, left = (height - down) // 2, (width - across) // 2
    return resized(image, new_height, new_width, box=(left, top, left + across, top + down))


def viewable(image: np.ndarray) -> np.ndarray:
    """An image that is neither grey nor RGB, as grey: its first channels side by side."""
    return image if len(image) in (1, 3) else np.concatenate(list(image[:_MOST_SHOWN]), axis=1)[None]


def resized(
    image: np.ndarray, height: int, width: int, box: tuple[float, float, float, float] | None = None
) -> np.ndarray:
    """Antialiased bicubic, of the whole image or of the part (left, top, right, bottom)."""
    planes = (Image.fromarray(plane.astype(np.float32, copy=False)) for plane in image)
    return np.array([plane.resize((width, height), Image.Resampling.BICUBIC, box) for plane in planes]).clip(0, 1)


def to_bytes(image: np.ndarray) -> np.ndarray:
    """The nearest 8-bit levels, in the same layout. Values outside [0, 1] are clamped, and NaN is black."""
    return np.rint(np.nan_to_num(image.clip(0, 1)) * 255).astype(np.uint8)


def grid(images: np.ndarray, columns: int | None = None) -> np.ndarray:
    """Images (N, C, H, W) as one, row by row, with thin white gaps. By default it is about square."""
    count, channels, height, width = images.shape
    columns = min(count, columns or math.ceil(math.sqrt(count)))
    down, across = height + _GAP, width + _GAP
    sheet = np.ones((channels, math.ceil(count / columns) * down - _GAP, columns * across - _GAP), np.float32)
    for index, image in enumerate(images):
        top, left = index // columns * down, index % columns * across
        sheet[:, top : top + height, left : left + width] = image
    return sheet
