"""Linear DNG, as scanners write it: every pixel has all its colours (Adobe's DNG specification 1.7, chapters 5 and 6).

The samples stay linear, since a tone curve is a matter of taste, and a profile says what they mean.
"""

from typing import Any

import numpy as np

from pipeline.data.images.profiles import PRIMARIES, matrix_profile
from pipeline.errors import BadRow

LINEAR_RAW, MOSAIC = 34892, 32803
DNG_VERSION = 50706
_LINEARISATION, _BLACK, _WHITE, _CROP_ORIGIN, _CROP_SIZE, _ACTIVE_AREA = 50712, 50714, 50717, 50719, 50720, 50829
_MATRICES, _ANALOG_BALANCE, _NEUTRAL, _WHITE_XY = (50722, 50721), 50727, 50728, 50729
_BLACK_DELTAS, _OPCODES = (50715, 50716), (51008, 51009)
_RATIONALS = (5, 10)


def raw_file() -> BadRow:
    return BadRow("camera raw files are not supported. Develop it in a raw converter, and save it as TIFF")


def _values(page: Any, code: int) -> np.ndarray:
    """Empty where the tag is absent."""
    if (tag := page.tags.get(code)) is None:
        return np.empty(0)
    values = np.array(list(tag.value) if isinstance(tag.value, bytes) else tag.value, float).ravel()
    return values[::2] / values[1::2] if tag.dtype in _RATIONALS else values


def cropped(samples: np.ndarray, page: Any) -> np.ndarray:
    """To the part that the file calls its picture."""
    if len(area := _values(page, _ACTIVE_AREA).astype(int)) == 4:
        samples = samples[area[0] : area[2], area[1] : area[3]]
    if len(size := _values(page, _CROP_SIZE).astype(int)) == 2:
        left, top = (*_values(page, _CROP_ORIGIN).astype(int), 0, 0)[:2]
        samples = samples[top : top + size[1], left : left + size[0]]
    if not samples.size:
        raise ValueError("its crop is empty")
    return samples


def developed(samples: np.ndarray, page: Any, first: Any) -> tuple[np.ndarray, bytes | None]:
    """The colours in 16 bits, from black to white and balanced, and their profile. `samples` is overwritten."""
    colours = 3 if samples.shape[2] >= 3 else 1
    matrix = next((values for code in _MATRICES if len(values := _values(first, code))), np.empty(0))
    corrected = any(_values(page, code).any() for code in _BLACK_DELTAS + _OPCODES)
    if corrected or samples.dtype.kind != "u" or page.bitspersample > 16 or len(matrix) not in (0, 3 * colours):
        raise raw_file()
    gains, profile = np.ones(3), matrix_profile(None, PRIMARIES[1][1], None) if colours == 1 else None
    if colours == 3 and len(matrix):
        gains, profile = _calibration(matrix.reshape(3, 3), first)
    table, levels = _values(page, _LINEARISATION), np.arange(2 ** (8 * samples.itemsize))
    linear = table[levels.clip(0, len(table) - 1)] if len(table) else levels
    black, white = _values(page, _BLACK), _values(page, _WHITE)
    pixels = samples[..., :colours].astype(np.uint16, copy=False)
    for index in range(colours):
        low = black[index % len(black) :: samples.shape[2]].mean() if len(black) else 0
        high = white[index % len(white)] if len(white) else 2**page.bitspersample - 1
        if not low < high:
            raise ValueError("its black level is not below its white level")
        curve = np.rint(((linear - low) / (high - low) * gains[index]).clip(0, 1) * 65535).astype(np.uint16)
        pixels[..., index] = curve[pixels[..., index]]
    return pixels, profile


def _calibration(from_xyz: np.ndarray, first: Any) -> tuple[np.ndarray, bytes]:
    """The gains that make the file's neutral grey, and the profile of the balanced samples."""
    if len(balance := _values(first, _ANALOG_BALANCE)) == 3:
        from_xyz = balance[:, None] * from_xyz
    if len(neutral := _values(first, _NEUTRAL)) != 3:
        x, y = _values(first, _WHITE_XY) if _WHITE_XY in first.tags else PRIMARIES[1][1]
        neutral = from_xyz @ [x, y, 1 - x - y]
    if not (neutral > 0).all():
        raise ValueError("its white balance is not positive")
    to_xyz = np.linalg.inv(from_xyz) * neutral
    primaries, white = to_xyz[:2] / to_xyz.sum(0), to_xyz.sum(1)[:2] / to_xyz.sum()
    return neutral.max() / neutral, matrix_profile(primaries.T.ravel().tolist(), white.tolist(), None)
