"""JPEG 2000's JP2 container (ISO/IEC 15444-1, annex I). OpenJPEG codes the pixels, and passes on no metadata."""

import math
import re
import struct

import numpy as np

from pipeline.data.images.boxes import box, box_header, boxes, first_box
from pipeline.data.images.exif import resolution
from pipeline.data.images.iptc import from_photoshop
from pipeline.data.images.left_out import LeftOut
from pipeline.data.images.metadata import EXIF_PREFIX, Metadata, stated_dpi
from pipeline.data.images.page import ALPHA

_SIGNATURE = box(b"jP  ", b"\r\n\x87\n")
_XMP, _EXIF = bytes.fromhex("be7acfcb97a942e89c71999491e3afac"), b"JpgTiffExif->JP2"
_ADOBE_EXIF, _PHOTOSHOP = map(bytes.fromhex, ("0537cdab9d0c4431a72afa561f2a113e", "2c4c0100850440b9a03e562148d6dfeb"))
_IPTC, _GEOTIFF = map(bytes.fromhex, ("33c7a4d2b81d4723a0baf1a3e097ad38", "b14bf8bd083d4b43a5ae8cd7d5a6ce03"))
_ENUMERATED, _RESTRICTED_ICC, _ANY_ICC = 1, 2, 3
_CMYK, _SRGB, _GREY, _SYCC = 12, 16, 17, 18
_METRES_AN_INCH = 0.0254
_ENCODERS_NOTE = re.compile(rb"Created by OpenJPEG|Kakadu-|Kdu-|Creator: JasPer")
_OPACITY, _PREMULTIPLIED, _UNSPECIFIED = 1, 2, 2**16 - 1


def _header(content: bytes) -> list[tuple[bytes, bytes]]:
    """A bare codestream has none."""
    header = first_box(content, b"jp2h") if content.startswith(_SIGNATURE) else b""
    return [(kind, bytes(data)) for kind, data in boxes(header)]


def _is_profile(kind: bytes, data: bytes) -> bool:
    return kind == b"colr" and data[:1] in (bytes([_RESTRICTED_ICC]), bytes([_ANY_ICC]))


def jp2_bits(content: bytes) -> int:
    """Of the first component. Signed samples have 128 more."""
    stream = first_box(content, b"jp2c") if content.startswith(_SIGNATURE) else content
    return stream[42] + 1


def jp2_samples(content: bytes) -> np.ndarray:
    """As they are stored. imagecodecs would convert them from the file's profile to sRGB, so it is not shown that."""
    import imagecodecs

    header = _header(content)
    if profile := next((data[3:] for kind, data in header if _is_profile(kind, data)), None):
        others = (box(kind, data) for kind, data in header if kind != b"colr")
        plain = _enumerated({b"GRAY": _GREY, b"CMYK": _CMYK}.get(profile[16:20], _SRGB))
        stream = first_box(content, b"jp2c")
        content = b"".join([_start(*others, plain), box_header(b"jp2c", len(stream)), stream])
    return imagecodecs.jpeg2k_decode(content)


def jp2_extra_kind(content: bytes) -> int:
    """What the channel after the colours is, as TIFF numbers it."""
    definitions = dict(_header(content)).get(b"cdef", b"")
    kinds = {int.from_bytes(definitions[place : place + 2]) for place in range(4, len(definitions), 6)}
    return 1 if _PREMULTIPLIED in kinds else 0 if _UNSPECIFIED in kinds else ALPHA


def jp2_metadata(content: bytes, comment: bytes) -> Metadata:
    header, by_uuid, packets, left_out = _header(content), {}, [], set()
    for kind, data in boxes(content if header else b""):
        if kind == b"uuid":
            by_uuid[bytes(data[:16])] = bytes(data[16:])
        elif kind == b"xml " and b"adobe:ns:meta/" in bytes(data[:1024]):
            packets.append(bytes(data))
        elif kind in (b"xml ", b"asoc", b"jp2i", b"jumb"):
            left_out.add(LeftOut.PRIVATE)
    iptc, lost = from_photoshop(by_uuid.get(_PHOTOSHOP, b""))
    unknown = by_uuid.keys() - {_XMP, _EXIF, _ADOBE_EXIF, _PHOTOSHOP, _IPTC}
    left_out |= lost | {LeftOut.GEOTIFF if each == _GEOTIFF else LeftOut.PRIVATE for each in unknown}
    icc = next((data[3:] for kind, data in header if _is_profile(kind, data)), None)
    spaces = {int.from_bytes(data[3:7]) for kind, data in header if kind == b"colr"}
    if not icc and spaces - {_CMYK, _SRGB, _GREY, _SYCC}:
        left_out.add(LeftOut.PROFILE)
    exif = (by_uuid.get(_EXIF) or by_uuid.get(_ADOBE_EXIF, b"")).removeprefix(EXIF_PREFIX)
    grids = dict(header).get(b"res ", b"")
    return Metadata(
        icc,
        stated_dpi(_dpi(first_box(grids, b"resc")), _dpi(first_box(grids, b"resd")), resolution(exif)),
        exif or None,
        tuple(filter(None, [by_uuid.get(_XMP), *packets])),
        by_uuid.get(_IPTC) or iptc,
        comment=b"" if _ENCODERS_NOTE.match(comment) else comment,
        left_out=frozenset(left_out),
    )


def _dpi(grid: memoryview) -> tuple[float, float] | None:
    if len(grid) < 10:
        return None
    down, down_over, across, across_over, down_power, across_power = struct.unpack_from(">4H2b", grid)
    if not down_over or not across_over:
        return None
    return (
        across / across_over * 10.0**across_power * _METRES_AN_INCH,
        down / down_over * 10.0**down_power * _METRES_AN_INCH,
    )


def _grid(dpi: tuple[float, float]) -> bytes:
    """Pixels a metre, as a fraction over 254 with a power of ten. That is exact for a whole number of dpi."""
    across, down = (math.floor(math.log10(65_535 / each)) for each in dpi)
    return struct.pack(">4H2b", round(dpi[1] * 10**down), 254, round(dpi[0] * 10**across), 254, 4 - down, 4 - across)


def _enumerated(space: int) -> bytes:
    return box(b"colr", struct.pack(">BBBI", _ENUMERATED, 0, 0, space))


def _start(*header: bytes) -> bytes:
    return _SIGNATURE + box(b"ftyp", b"jp2 \0\0\0\0jp2 ") + box(b"jp2h", *header)


def jp2_file(samples: np.ndarray, metadata: Metadata, xmp: bytes) -> bytes:
    """Lossless. `samples` is (H, W) or (H, W, C), of uint8 or uint16, and a second or fourth channel is alpha."""
    import imagecodecs

    height, width, channels = np.atleast_3d(samples).shape
    colours = 3 if channels >= 3 else 1
    header = [box(b"ihdr", struct.pack(">IIHBBBB", height, width, channels, 8 * samples.itemsize - 1, 7, 0, 0))]
    if metadata.icc:
        header.append(box(b"colr", bytes([_RESTRICTED_ICC, 0, 0]), metadata.icc))
    else:
        header.append(_enumerated(_SRGB if colours == 3 else _GREY))
    if channels > colours:
        roles = [*((index, 0, index + 1) for index in range(colours)), (colours, _OPACITY, 0)]
        header.append(box(b"cdef", struct.pack(">H", channels), *(struct.pack(">3H", *role) for role in roles)))
    if metadata.dpi:
        header.append(box(b"res ", box(b"resc", _grid(metadata.dpi)), box(b"resd", _grid(metadata.dpi))))
    exif = box(b"uuid", _EXIF, metadata.exif) if metadata.exif else b""
    stream = imagecodecs.jpeg2k_encode(samples, 0, codecformat="j2k", reversible=True, planar=False)
    return b"".join([_start(*header), exif, box(b"uuid", _XMP, xmp), box_header(b"jp2c", len(stream)), stream])
