"""Storing each pixel's standard deviation over several draws, as a base64 PNG and the value that white stands for."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.data.images.codec import decode, encode_png


def spread_map(spread: np.ndarray) -> tuple[np.ndarray, float]:
    """The RMS over channels of standard deviations (C, H, W), scaled to [0, 1], and its maximum."""
    pixels = np.sqrt(np.square(spread, dtype=np.float64).mean(axis=0, keepdims=True))
    largest = float(pixels.max())
    return pixels / (largest or 1), largest


def pack_spread(spread: np.ndarray) -> dict[str, Any]:
    picture, largest = spread_map(spread)
    return {"max": largest, "png": base64.b64encode(encode_png(picture)).decode()}


def spread_picture(packed: Mapping[str, Any]) -> np.ndarray:
    """(1, H, W), as a fraction of its `max`."""
    return decode(base64.b64decode(packed["png"]))
