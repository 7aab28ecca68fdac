"""What a file says about its picture: colour space, resolution, EXIF, XMP and IPTC."""

from dataclasses import dataclass, replace
from typing import Any, Self

from pipeline.data.images import exif as exif_block
from pipeline.data.images.left_out import LeftOut

EXIF_PREFIX = b"Exif\0\0"


@dataclass(frozen=True)
class Metadata:
    icc: bytes | None = None
    dpi: tuple[float, float] | None = None
    """Across and down."""
    exif: bytes | None = None
    """From its TIFF header on."""
    xmp: tuple[bytes, ...] = ()
    """The packets as they were found: the main one, and then any that extend it."""
    iptc: bytes = b""
    """The datasets of IPTC's Information Interchange Model."""
    cicp: tuple[int, int] | None = None
    """The colour primaries and the transfer characteristics, as ITU-T H.273 numbers them."""
    chunks: tuple[tuple[bytes, bytes], ...] = ()
    """A PNG's own: its texts, its gamma and primaries, and the shape of its pixels."""
    comment: bytes = b""
    orientation: int = 1
    scale: float = 1.0
    """How the picture has been turned and enlarged. The XMP, which is parsed only for a copy, does not yet follow."""
    left_out: frozenset[LeftOut] = frozenset()

    def lacking(self, *names: LeftOut) -> Self:
        return replace(self, left_out=self.left_out.union(names))

    def upright(self, orientation: Any) -> Self:
        """For the picture once this EXIF orientation is undone. No viewer may turn it again."""
        orientation = int(orientation) if orientation in range(1, 9) else 1
        turned = replace(self._reshaped(orientation >= 5, 1.0), orientation=orientation)
        if self.exif and not turned.exif:
            return turned.lacking(LeftOut.EXIF)
        return turned.lacking(LeftOut.PREVIEW) if self.exif and exif_block.has_thumbnail(self.exif) else turned

    def enlarged(self, scale: float) -> Self:
        return replace(self._reshaped(False, scale), scale=self.scale * scale)

    def _reshaped(self, transposed: bool, scale: float) -> Self:
        dpi = self.dpi and (scale * self.dpi[transposed], scale * self.dpi[not transposed])
        chunks = tuple(
            (kind, data[4:8] + data[:4] + data[8:] if transposed and kind == b"pHYs" else data)
            for kind, data in self.chunks
        )
        exif = self.exif and exif_block.reshaped(self.exif, transposed, scale)
        return replace(self, dpi=dpi, exif=exif, chunks=chunks)


def stated_dpi(*claims: Any) -> tuple[float, float] | None:
    """The first valid resolution. Any other is preferred to 72 dpi, which is often a placeholder."""
    sound = [(float(each[0]), float(each[1])) for each in claims if each and all(0 < side < 10**6 for side in each)]
    return min(sound, key=lambda each: round(each[0]) == 72, default=None)


def text_of(content: bytes) -> str:
    """For text that names no encoding. Hardly anything else is valid UTF-8, and older programs wrote Windows-1252."""
    try:
        return content.decode()
    except UnicodeDecodeError:
        return content.decode("cp1252", "replace")
