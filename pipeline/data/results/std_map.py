"""Storing each pixel's standard deviation over several draws: as a picture with its white's value, and as a file."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any, cast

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


def spread_floats(pages: Sequence[np.ndarray]) -> bytes:
    """An .npz file with an array (C, H, W) for each page: `page_1`, `page_2` and so on."""
    file, arrays = io.BytesIO(), {f"page_{number}": each for number, each in enumerate(pages, start=1)}
    np.savez(file, **cast(Any, arrays))
    return file.getvalue()


def spread_files(record: Mapping[str, Any]) -> list[tuple[str, str | None]]:
    """The path and the checksum of each file that an archive's `details.spread` names."""
    return [(each["path"], each.get("sha256")) for each in (record, record.get("floats", {})) if "path" in each]


def spread_picture(packed: Mapping[str, Any]) -> np.ndarray:
    """(1, H, W), as a fraction of its `max`."""
    return decode(base64.b64decode(packed["png"]))
