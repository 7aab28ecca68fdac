"""What a file says about its picture: colour profile, resolution, EXIF and XMP."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self
from xml.sax.saxutils import escape

from pipeline.data.images.exif import reshaped as reshaped_exif

EXIF_PREFIX = b"Exif\0\0"
_RDF_END = b"</rdf:RDF>"
_EMPTY_XMP = (
    b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    b"</rdf:RDF></x:xmpmeta>"
)
_HISTORY_START = b'<rdf:Description rdf:about="" xmlns:scorepipe="urn:scorepipe:1/"><scorepipe:Restored><rdf:Seq>'
_HISTORY_END = b"</rdf:Seq></scorepipe:Restored></rdf:Description>"


@dataclass(frozen=True)
class Metadata:
    icc: bytes | None = None
    dpi: tuple[float, float] | None = None
    """Across and down."""
    exif: bytes | None = None
    """From its TIFF header on."""
    xmp: bytes | None = None
    chunks: tuple[tuple[bytes, bytes], ...] = ()
    """A PNG's own: its texts, its gamma and primaries, and the shape of its pixels."""
    comment: bytes = b""
    """A JPEG's or a GIF's."""

    def reshaped(self, transposed: bool = False, scale: float = 1.0) -> Self:
        """For the picture once it is upright, or enlarged. No viewer may turn it again."""
        dpi = self.dpi and (scale * self.dpi[transposed], scale * self.dpi[not transposed])
        xmp = self.xmp and re.sub(rb"(tiff:Orientation(?:=[\"']|>))\d", rb"\g<1>1", self.xmp)
        chunks = tuple(
            (kind, data[4:8] + data[:4] + data[8:] if transposed and kind == b"pHYs" else data)
            for kind, data in self.chunks
        )
        exif = self.exif and reshaped_exif(self.exif, transposed, scale)
        return replace(self, dpi=dpi, xmp=xmp, exif=exif, chunks=chunks)

    def xmp_with(self, record: str) -> bytes:
        """Its XMP, which now also tells of this restoration, after any earlier ones."""
        xmp = self.xmp if self.xmp and _RDF_END in self.xmp else _EMPTY_XMP
        entry = f"<rdf:li>{escape(record)}</rdf:li>".encode()
        if _HISTORY_END in xmp:
            return xmp.replace(_HISTORY_END, entry + _HISTORY_END, 1)
        return xmp.replace(_RDF_END, _HISTORY_START + entry + _HISTORY_END + _RDF_END, 1)


def png_chunks(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The type and the data of each, but for the pixels."""
    place = 8
    while place + 12 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, place)
        if kind != b"IDAT":
            yield kind, content[place + 8 : place + 8 + length]
        place = len(content) if kind == b"IEND" else place + length + 12
