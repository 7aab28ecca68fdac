"""Images in their own units: pictures, .npy files, DICOM, and TIFF of any type. Each is an array (C, H, W)."""

import re
from typing import NamedTuple

import numpy as np

from pipeline.data.images import npy
from pipeline.data.images.codec import first_pixels, format_name, reading
from pipeline.data.images.colour import OVERSHOOT
from pipeline.data.images.dicom import is_dicom, read_dicom
from pipeline.data.images.page import MAX_FLOAT_PIXELS
from pipeline.data.images.tiff import tiff_values
from pipeline.data.images.transforms import to_floats
from pipeline.errors import BadRow
from pipeline.units import UNIT, ValueRange

MAX_VALUES = 2**28
_MOST_COLOURS = 4
_EXTENSION = re.compile(r"\.(?:npy|dcm|dicom|ima)\Z", re.IGNORECASE)


class Values(NamedTuple):
    array: np.ndarray
    """Real and finite, in the data's own units. For a picture with a white, those are intensities on [0, 1]."""
    white: int | None = None
    """Of a picture that was read as intensities: 255 if it has 8 bits, 65535 if it has 16, and otherwise 1."""
    is_complex: bool = False

    def check_scale(self, units: ValueRange) -> None:
        """Any other range is a window that the user chose. [0, 1] is the default, and clipping to it would mislead."""
        if units == UNIT and not self.white:
            low, high = float(self.array.min()), float(self.array.max())
            if low < -OVERSHOOT or high > 1 + OVERSHOOT:
                raise BadRow(
                    f"its values run from {low:.4g} to {high:.4g}. Scale them to [0, 1], or train a prior with a range"
                )

    def on_unit(self, units: ValueRange) -> np.ndarray:
        """As float32 on [0, 1]. What lies outside the range is clipped."""
        if units == UNIT and self.white:
            return self.array
        self.check_scale(units)
        return units.to_unit(self.array.astype(np.float64)).clip(0, 1).astype(np.float32, order="C")


def has_array_extension(name: str) -> bool:
    return _EXTENSION.search(name) is not None


def is_array(head: bytes) -> bool:
    """Whether a file's first 132 bytes are those of .npy or DICOM. A DICOM file may also begin as a TIFF does."""
    return head.startswith(npy.MAGIC) or (format_name(head) in (None, "TIFF") and is_dicom(head))


def read_values(content: bytes, units: ValueRange = UNIT) -> Values:
    """`units` say whether a picture's whole numbers count as they are stored, or as fractions of its white."""
    if content.startswith(npy.MAGIC):
        header = npy.Header.of(content)
        header.check("biufc", MAX_VALUES)
        return _checked(_channels_first(header.values(memoryview(content)[header.start :])))
    if is_array(content):
        with reading("DICOM", MAX_FLOAT_PIXELS):
            return _checked(read_dicom(content))
    name = format_name(content)
    if name == "TIFF" and units != UNIT and (found := _of_tiff(content)) and (units.takes_counts or _unscaled(found)):
        return found
    try:
        pixels = first_pixels(content)
    except BadRow:
        if name == "TIFF" and (found := _of_tiff(content)):
            return found
        raise
    whole, eight_bits = pixels.dtype.kind == "u", pixels.dtype == np.uint8 or name == "JPEG"
    if not units.takes_counts:
        return Values(to_floats(pixels), 255 if eight_bits else 65535 if whole else 1)
    if eight_bits or name == "PNG":
        return Values(pixels if whole else pixels * 255)
    raise BadRow(f"the stored numbers of this {name} file cannot be read. Save it as a grey or RGB PNG, or as .npy")


def _unscaled(found: Values) -> bool:
    return found.array.dtype.kind not in "bu" or found.array.itemsize > 2


def _of_tiff(content: bytes) -> Values | None:
    with reading("TIFF", MAX_FLOAT_PIXELS):
        samples = tiff_values(content, MAX_VALUES)
    return None if samples is None else _checked(samples)


def _channels_first(array: np.ndarray) -> np.ndarray:
    if array.ndim == 2:
        return array[None]
    if array.ndim == 4 and len(array) == 1:
        return array[0]
    if array.ndim != 3:
        raise BadRow(f"its shape is {list(array.shape)}. An image is [height, width] or [channels, height, width]")
    channels, height, width = array.shape
    if channels > _MOST_COLOURS and (width <= _MOST_COLOURS or width < min(channels, height)):
        raise BadRow(
            f"its shape is {list(array.shape)}, which looks like channels last. Put them first. "
            f"If it does have {channels:,} channels, give it the shape {[1, *array.shape]}. "
            f"If it is a stack of grey images, give it the shape {[channels, 1, height, width]}"
        )
    return array


def _checked(array: np.ndarray) -> Values:
    """A complex channel becomes two: its real part, and then its imaginary part."""
    if array.dtype.kind in "fc" and (bad := array.size - np.count_nonzero(np.isfinite(array))):
        raise BadRow(f"it holds NaN, null or infinite values ({bad:,}). Replace them")
    if array.dtype.kind != "c":
        return Values(array)
    return Values(np.stack([array.real, array.imag], axis=1).reshape(-1, *array.shape[1:]), is_complex=True)
