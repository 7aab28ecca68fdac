"""Reading one DICOM slice in its modality's units, with pydicom. The sections named are those of DICOM PS3.3."""

import io
from functools import cache
from typing import Any

import numpy as np

from pipeline.data.images.page import MAX_FLOAT_PIXELS, check_size
from pipeline.errors import BadRow

HEAD_BYTES = 132
_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_PADDING = (
    ("PixelPaddingValue", "PixelPaddingRangeLimit"),
    ("FloatPixelPaddingValue", "FloatPixelPaddingRangeLimit"),
    ("DoubleFloatPixelPaddingValue", "DoubleFloatPixelPaddingRangeLimit"),
)
_DECOMPRESS = "Decompress it, as `gdcmconv --raw` does"


def is_dicom(head: bytes) -> bool:
    """By the marker behind the preamble. A file with no preamble begins with an early element of group 2 or 8."""
    bare = head[:2] in (b"\x02\0", b"\x08\0") and head[2:4] in (b"\0\0", b"\x01\0", b"\x05\0", b"\x08\0", b"\x16\0")
    typed = head[4:6] in (b"UL", b"OB", b"CS", b"UI") or (head[4:5] != b"\0" and head[5:8] == b"\0\0\0")
    return head[128:HEAD_BYTES] == b"DICM" or (bare and typed)


def read_dicom(content: bytes) -> np.ndarray:
    """(C, H, W): one channel in the modality's units, or three of RGB."""
    pydicom = _pydicom()
    file = pydicom.dcmread(io.BytesIO(content), force=True)
    if "Rows" not in file or not any(name in file for name in _PIXELS):
        raise BadRow("the DICOM file holds no image, or is cut short. Move it away, or copy it again")
    if (frames := int(file.get("NumberOfFrames") or 1)) > 1:
        raise BadRow(f"the DICOM file has {frames:,} frames, and volumes are not supported. Save each as a file")
    check_size(file.Rows, file.Columns, MAX_FLOAT_PIXELS)
    if "TransferSyntaxUID" not in file.file_meta:
        implicit, _ = file.original_encoding
        uid = pydicom.uid
        file.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
    syntax = file.file_meta.TransferSyntaxUID
    try:
        stored = pydicom.pixels.pixel_array(file, index=0)
    except (NotImplementedError, RuntimeError) as error:
        raise BadRow(f"its pixels, stored as {syntax.name:.80}, cannot be decoded. {_DECOMPRESS}") from error
    if file.PhotometricInterpretation == "PALETTE COLOR":
        colours = pydicom.pixels.apply_color_lut(stored, file)[..., :3]
        # Tables have 16 bits even for 8-bit indices, which would put them on another scale than RGB files.
        stored = colours >> 8 * max(0, colours.itemsize - stored.itemsize)
    if stored.ndim == 3:
        return stored.transpose(2, 0, 1)
    padding = _padding(stored, file)
    values = _in_modality_units(stored, file)
    # Padding marks what lies outside the scan (C.7.5.1.1.2). It becomes the slice's background, which in CT is air.
    if padding.any() and not padding.all():
        values = np.where(padding, values[~padding].min(), values)
    elif padding.all():
        raise BadRow("the DICOM slice holds nothing but padding. Move it away")
    return values[None]


def _padding(stored: np.ndarray, file: Any) -> np.ndarray:
    for names in _PADDING:
        if bounds := [_as_stored(each, stored) for name in names if (each := file.get(name)) is not None]:
            return np.isnan(stored) if np.isnan(bounds).any() else (stored >= min(bounds)) & (stored <= max(bounds))
    return np.zeros(stored.shape, bool)


def _as_stored(value: float | bytes, stored: np.ndarray) -> float:
    """Scanners often write a signed padding value as an unsigned one: 63536 for -2000."""
    value = int.from_bytes(value, "little") if isinstance(value, bytes) else value
    return value - 2**16 if stored.dtype.kind == "i" and value >= 2**15 else value


def _in_modality_units(stored: np.ndarray, file: Any) -> np.ndarray:
    """Through the modality's table, or its slope and intercept (C.11.1). Display windows are not applied."""
    owner = file
    for name in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in file.get(name) or ():
            owner = next(iter(group.get("PixelValueTransformationSequence") or ()), owner)
    if owner.get("ModalityLUTSequence"):
        table = owner.ModalityLUTSequence[0]
        values, unit = _pydicom().pixels.apply_modality_lut(stored, file).astype(np.float64), table.ModalityLUTType
        extremes = float(2 ** table.LUTDescriptor[2] - 1)
    else:
        slope = float(owner.get("RescaleSlope") or file.get("DoseGridScaling") or 1)
        intercept, unit = float(owner.get("RescaleIntercept") or 0), owner.get("RescaleType")
        values = stored.astype(np.float64) * slope + intercept
        ends = -1 if stored.dtype.kind == "i" else 2 ** (file.get("BitsStored") or 0) - 1
        extremes = ends * slope + 2 * intercept
    # MONOCHROME1 shows its least value as white. A physical value stays what it is, however it is shown.
    physical = file.get("Modality") in ("CT", "PT", "RTDOSE") or unit not in (None, "", "US")
    return extremes - values if file.PhotometricInterpretation == "MONOCHROME1" and not physical else values


@cache
def _pydicom() -> Any:
    """With imagecodecs as the decoder of the compressions for which pydicom would need further libraries."""
    try:
        import pydicom
        import pydicom.pixels
    except ImportError as error:
        raise BadRow("DICOM files need an extra. Run: pip install 'scorepipe[dicom]'") from error
    for syntax in _DECODERS:
        pydicom.pixels.get_decoder(syntax).add_plugin("scorepipe", (__name__, "decode_frame"))
    return pydicom


_DECODERS = {
    f"1.2.840.10008.1.2.4.{number}": name
    for name, numbers in (("jpeg8", (51, 57, 70)), ("jpegls", (80, 81)), ("jpeg2k", (201, 202, 203)))
    for number in numbers
}


def is_available(syntax: str) -> bool:
    """pydicom asks this of a decoder's module."""
    return syntax in _DECODERS


def decode_frame(frame: bytes, runner: Any) -> bytes:
    import imagecodecs

    if runner.samples_per_pixel != 1:
        raise NotImplementedError("Only grey frames are decoded here.")
    samples = getattr(imagecodecs, f"{_DECODERS[runner.transfer_syntax]}_decode")(frame)
    return samples.astype(f"<{samples.dtype.kind}{runner.bits_allocated // 8}").tobytes()
