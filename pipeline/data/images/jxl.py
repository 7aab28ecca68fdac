"""JPEG XL. imagecodecs codes the pixels, but tells neither their number beforehand nor their colour space.

Those are asked of the libjxl that it is linked to, by the interface of jxl/decode.h.
"""

import ctypes
from collections.abc import Generator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from pipeline.data.images.boxes import box, boxes
from pipeline.data.images.colour import in_own_depth, overshoot
from pipeline.data.images.exif import resolution
from pipeline.data.images.left_out import LeftOut
from pipeline.data.images.metadata import Metadata, stated_dpi
from pipeline.data.images.page import ALPHA, MAX_PAGES, CheckSize, Page, check_pages
from pipeline.data.images.profiles import HLG, PQ
from pipeline.data.images.xmp import MAX_BYTES
from pipeline.errors import BadRow

_BASIC_INFO, _COLOUR_ENCODING, _FRAME = 0x40, 0x100, 0x400
_OF_DECODED_PIXELS = 1
_D65, _SRGB_PRIMARIES, _SRGB_TRANSFER, _P3 = 1, 1, 13, 11
_OTHER_BOXES = {b"jhgm": LeftOut.MAP, b"jumb": LeftOut.CREDENTIALS}


class _BasicInfo(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint32) for name in ("container", "width", "height", "bits", "exponent_bits")),
        ("tone_mapping", ctypes.c_uint32 * 4),
        *((name, ctypes.c_uint32) for name in ("original_profile", "preview", "animation", "orientation")),
        *((name, ctypes.c_uint32) for name in ("colours", "extras", "alpha_bits", "alpha_exponent", "premultiplied")),
        ("rest", ctypes.c_uint8 * 256),
    )


class _ColourEncoding(ctypes.Structure):
    _fields_ = (
        ("space", ctypes.c_int),
        ("white", ctypes.c_int),
        ("white_xy", ctypes.c_double * 2),
        ("primaries", ctypes.c_int),
        ("primaries_xy", ctypes.c_double * 6),
        ("transfer", ctypes.c_int),
        ("rest", ctypes.c_uint8 * 64),
    )


class Header(NamedTuple):
    info: _BasicInfo
    frames: int
    icc: bytes | None
    cicp: tuple[int, int] | None


@cache
def _libjxl() -> ctypes.CDLL:
    from imagecodecs import _jpegxl

    library = ctypes.CDLL(_jpegxl.__file__)
    if not hasattr(library, "JxlDecoderCreate"):
        raise BadRow("JPEG XL files cannot be read with this build of imagecodecs. Convert it to PNG or TIFF")
    library.JxlDecoderCreate.restype = ctypes.c_void_p
    return library


def jxl_header(content: bytes, check_size: CheckSize) -> Header:
    """No pixel is decoded. Of a file's beginning, it tells what is there."""
    library, info, frames = _libjxl(), _BasicInfo(), 0
    colour: tuple[bytes | None, tuple[int, int] | None] = None, None
    decoder = ctypes.c_void_p(library.JxlDecoderCreate(None))
    try:
        library.JxlDecoderSetKeepOrientation(decoder, 1)
        library.JxlDecoderSubscribeEvents(decoder, _BASIC_INFO | _COLOUR_ENCODING | _FRAME)
        library.JxlDecoderSetInput(decoder, content, ctypes.c_size_t(len(content)))
        while frames <= MAX_PAGES and (event := library.JxlDecoderProcessInput(decoder)) >= _BASIC_INFO:
            if event == _BASIC_INFO:
                library.JxlDecoderGetBasicInfo(decoder, ctypes.byref(info))
                check_size(info.height, info.width)
            elif event == _COLOUR_ENCODING:
                colour = _colour_space(library, decoder)
            else:
                frames += 1
    finally:
        library.JxlDecoderDestroy(decoder)
    # libjxl reports success as 0. Anything else means that it lacks some of the file.
    return Header(info, frames if event == 0 or frames > MAX_PAGES else 0, *colour)


def _colour_space(library: ctypes.CDLL, decoder: ctypes.c_void_p) -> tuple[bytes | None, tuple[int, int] | None]:
    """A profile unless it is sRGB, and for HDR the CICP numbers, which libjxl's own follow."""
    encoding, size = _ColourEncoding(), ctypes.c_size_t()
    failed = library.JxlDecoderGetColorAsEncodedProfile(decoder, _OF_DECODED_PIXELS, ctypes.byref(encoding))
    if not failed and encoding.white == _D65:
        primaries = _SRGB_PRIMARIES if encoding.space else encoding.primaries
        if (primaries, encoding.transfer) == (_SRGB_PRIMARIES, _SRGB_TRANSFER):
            return None, None
        if encoding.transfer in (PQ, HLG) and primaries in (_SRGB_PRIMARIES, 9, _P3):
            return None, (12 if primaries == _P3 else primaries, encoding.transfer)
    library.JxlDecoderGetICCProfileSize(decoder, _OF_DECODED_PIXELS, ctypes.byref(size))
    profile = ctypes.create_string_buffer(size.value)
    library.JxlDecoderGetColorAsICCProfile(decoder, _OF_DECODED_PIXELS, profile, size)
    return profile.raw or None, None


def read_jxl(content: bytes, whole: bool, check_size: CheckSize) -> Generator[Page]:
    """Unless it is `whole`, only the first frame's pixels."""
    import imagecodecs

    header = jxl_header(content, check_size)
    info, frames = header.info, header.frames
    if not frames:
        raise ValueError("its frames cannot be read")
    if info.extras > bool(info.alpha_bits):
        raise BadRow("a JPEG XL with channels besides colour and alpha is not supported. Save it as PNG or TIFF")
    frames = frames if whole else 1
    check_pages(frames, frames * info.height * info.width)
    for frame in range(frames):
        samples = np.atleast_3d(imagecodecs.jpegxl_decode(content, index=frame, keeporientation=True))
        floats = samples.dtype.kind == "f"
        white = 1 if floats else 2**info.bits - 1
        pixels = in_own_depth(samples[..., : info.colours], white)
        if not whole:
            yield Page.upright(pixels, info.orientation)
            return
        alpha = in_own_depth(samples[..., info.colours :], white) if info.alpha_bits else None
        kinds = (1 if info.premultiplied else ALPHA,) if info.alpha_bits else ()
        metadata = _metadata(content, header).lacking(*overshoot(samples))
        page = Page.upright(pixels, info.orientation, 32 if floats else 8 * samples.itemsize, alpha, kinds, metadata)
        yield replace(page, pages_in_file=frames)


def _metadata(content: bytes, header: Header) -> Metadata:
    import imagecodecs

    found, left_out = {}, set()
    for kind, data in boxes(content if header.info.container else b""):
        if compressed := kind == b"brob":
            kind, data = bytes(data[:4]), data[4:]
        if kind in _OTHER_BOXES:
            left_out.add(_OTHER_BOXES[kind])
        elif kind in (b"Exif", b"xml ") and kind not in found:
            try:
                found[kind] = bytes(imagecodecs.brotli_decode(data, out=MAX_BYTES) if compressed else data)
            except imagecodecs.BrotliError:
                left_out.add(LeftOut.EXIF if kind == b"Exif" else LeftOut.BROKEN_XMP)
    left_out |= {LeftOut.TIMING} if header.frames > 1 else set()
    left_out |= {LeftOut.PREVIEW} if header.info.preview else set()
    exif = found.get(b"Exif", b"")
    exif = exif[4 + int.from_bytes(exif[:4]) :]
    xmp = (found[b"xml "],) if found.get(b"xml ") else ()
    dpi = stated_dpi(resolution(exif))
    return Metadata(header.icc, dpi, exif or None, xmp, cicp=header.cicp, left_out=frozenset(left_out))


def jxl_file(samples: np.ndarray, metadata: Metadata, xmp: bytes) -> bytes:
    """Lossless, for 8 bits in sRGB. imagecodecs takes no profile, and declares deeper samples to be linear."""
    import imagecodecs

    coded = imagecodecs.jpegxl_encode(samples, lossless=True, effort=3, usecontainer=True)
    parts = [box(kind, data) for kind, data in boxes(coded)]
    exif = box(b"Exif", bytes(4), metadata.exif) if metadata.exif else b""
    return b"".join([*parts[:-1], exif, box(b"xml ", xmp), parts[-1]])
