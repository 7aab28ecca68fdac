"""Writing restored pages as a copy of their original, with its depth, alpha and metadata."""

import io
import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from PIL import ExifTags, Image

from pipeline.data.images import jpeg
from pipeline.data.images.codec import format_name
from pipeline.data.images.description import Derivation, Origin, gathered, restate, sign
from pipeline.data.images.dng import DNG_VERSION
from pipeline.data.images.exif import byte_order, main_fields, resolution, with_unique_id
from pipeline.data.images.jp2 import jp2_file
from pipeline.data.images.jxl import jxl_file
from pipeline.data.images.left_out import LeftOut
from pipeline.data.images.metadata import text_of
from pipeline.data.images.page import ALPHA, Page
from pipeline.data.images.png import png_file
from pipeline.data.images.png_chunks import add_png_texts, png_chunks
from pipeline.data.images.profiles import cicp_profile, is_matrix_profile
from pipeline.data.images.tiff_writer import Compression, has_other_tags, tiff_file
from pipeline.data.images.transforms import white_of
from pipeline.data.images.xmp import Packet

FileFormat = Literal["png", "tiff", "jpeg", "jp2", "webp", "jxl", "bmp"]
SUFFIXES: dict[FileFormat, str] = {
    "png": ".png",
    "tiff": ".tif",
    "jpeg": ".jpg",
    "jp2": ".jp2",
    "webp": ".webp",
    "jxl": ".jxl",
    "bmp": ".bmp",
}
_WRITABLE: dict[str | None, FileFormat] = {
    "PNG": "png",
    "TIFF": "tiff",
    "JPEG": "jpeg",
    "JPEG 2000": "jp2",
    "WebP": "webp",
    "JPEG XL": "jxl",
    "BMP": "bmp",
}
_WEBP_SIDE = 16_383


class PageWithProvenance(NamedTuple):
    page: Page
    record: str
    """One line that tells how the page was restored."""


class Copy(NamedTuple):
    format: FileFormat
    content: bytes
    left_out: tuple[str, ...]
    """What the original held and the copy cannot carry."""


def format_of(content: bytes) -> FileFormat | None:
    """The format that an original is in, if a copy can be written in it."""
    name = format_name(content)
    return None if name == "TIFF" and DNG_VERSION in main_fields(content) else _WRITABLE.get(name)


def encode_copy(
    pages: Iterator[PageWithProvenance],
    wanted: FileFormat,
    origin: Origin | None = None,
    compression: Compression = "deflate",
) -> Copy:
    """What the wanted format cannot hold becomes PNG, and what PNG cannot hold TIFF.

    Two pages at most are in memory. Without an origin the copy has no identity and no date, so it is always the same.
    """
    ahead = [next(pages), *filter(None, [next(pages, None)])]
    derivation, sidecar = origin and Derivation.now(origin), origin and origin.sidecar
    candidates: tuple[FileFormat, ...] = (wanted, "png") if len(ahead) == 1 else ()
    kind: FileFormat = next((each for each in candidates if _holds(each, *ahead[0], bool(sidecar))), "tiff")
    left_out: set[LeftOut] = set()
    order = byte_order(ahead[0].page.metadata.exif or b"II")

    def described() -> Iterator[tuple[Page, Packet, str]]:
        own_sidecar = sidecar
        while each := ahead.pop(0) if ahead else next(pages, None):
            page, packet = _described(*each, kind, order, derivation, own_sidecar)
            left_out.update(page.metadata.left_out)
            own_sidecar = None
            yield page, packet, each.record

    if kind == "tiff":
        serialised = ((page, packet.serialised(), record) for page, packet, record in described())
        content = tiff_file(serialised, order, compression)
    else:
        content = _single_page(kind, *next(described()))
    return Copy(kind, content, tuple(name.value for name in LeftOut if name in left_out))


def _holds(kind: FileFormat, page: Page, record: str, has_sidecar: bool) -> bool:
    metadata, (channels, *sides) = page.metadata, page.pixels.shape
    if page.infrared is not None:
        return kind == "tiff"
    if kind == "jpeg":
        opaque = page.extra is None or (all(page.kinds) and bool((page.extra == white_of(page.extra)).all()))
        fits = len(metadata.exif or b"") <= jpeg.MAX_EXIF and len(metadata.comment) + len(record) <= jpeg.MAX_SEGMENT
        return opaque and max(sides) <= jpeg.MAX_SIDE and fits
    if page.bits > 16 or page.kinds not in ((), (ALPHA,)):
        return kind == "tiff"
    # WebP and JPEG XL have no place for a resolution but their EXIF.
    plain = page.bits == 8 and (not metadata.dpi or resolution(metadata.exif or b"") is not None)
    match kind:
        case "jp2":
            return not metadata.icc or is_matrix_profile(metadata.icc, channels)
        case "webp":
            return plain and channels == 3 and max(sides) <= _WEBP_SIDE
        case "jxl":
            return plain and not metadata.icc and not metadata.cicp
        case "bmp":
            said = metadata.icc, metadata.cicp, metadata.exif, metadata.xmp, metadata.iptc, metadata.comment
            return page.bits == 8 and not (page.kinds or any(said) or metadata.chunks or has_sidecar)
    return True


def _described(
    page: Page, record: str, kind: FileFormat, order: str, derivation: Derivation | None, sidecar: bytes | None
) -> tuple[Page, Packet]:
    """The page with the metadata that a copy of this kind gets, and its XMP."""
    metadata = page.metadata
    packet, left_out = gathered(page, sidecar)
    icc, exif = metadata.icc, metadata.exif
    if metadata.cicp and not icc and not (icc := cicp_profile(metadata.cicp, len(page.pixels))) and kind != "png":
        left_out.add(LeftOut.PROFILE)
    if exif and kind == "tiff" and byte_order(exif) != order:
        exif = None
        left_out.add(LeftOut.EXIF)
    if kind == "tiff" and has_other_tags(exif or b""):
        left_out.add(LeftOut.PRIVATE)
    if kind != "png":
        left_out |= add_png_texts(packet, metadata)
    if kind == "jpeg" and page.bits > 8:
        left_out.add(LeftOut.DEPTH)
    if kind == "bmp":
        left_out.add(LeftOut.RECORD)
    # The comment of an earlier copy ends with its record, which the XMP has too, and which is no caption.
    records = {(item.text or "").encode() for item in packet.items("scorepipe:Restored")} - {b""}
    comment = b"\n".join(line for line in metadata.comment.split(b"\n") if line not in records)
    caption = main_fields(exif or b"").get(ExifTags.Base.ImageDescription)
    has_room = kind in ("png", "jpeg") or (kind == "tiff" and not (caption and caption.value.strip(b"\0")))
    if comment and not has_room:
        if packet.states("exif:UserComment"):
            left_out.add(LeftOut.TEXTS)
        else:
            packet.set_array("exif:UserComment", "Alt", [text_of(comment.rstrip(b"\0"))])
    unique = (derivation.document if derivation else uuid.uuid5(uuid.NAMESPACE_OID, f"{record}{exif!r}")).hex
    restate(packet, {"dc:format": f"image/{kind}", "exif:ImageUniqueID": unique})
    sign(packet, record, derivation)
    metadata = replace(metadata, icc=icc, exif=exif and with_unique_id(exif, unique), comment=comment)
    return replace(page, metadata=metadata.lacking(*left_out)), packet


def _single_page(kind: FileFormat, page: Page, packet: Packet, record: str) -> bytes:
    metadata = page.metadata
    if kind == "jpeg":
        comment = b"\n".join(filter(None, [metadata.comment, record.encode()]))
        return jpeg.jpeg_file(Page(page.pixels).samples(8), metadata, packet, comment)
    samples, xmp = page.samples(page.bits), packet.serialised()
    options: dict[str, Any]
    match kind:
        case "png":
            return png_file(samples, png_chunks(metadata, xmp, record))
        case "jp2":
            return jp2_file(samples, metadata, xmp)
        case "jxl":
            return jxl_file(samples, metadata, xmp)
        case "webp":
            options = {"lossless": True, "exact": True, "icc_profile": metadata.icc, "xmp": xmp}
            options["exif"] = metadata.exif or b""
        case _:
            options = {"dpi": metadata.dpi or (0, 0)}
    file = io.BytesIO()
    Image.fromarray(samples).save(file, kind, **options)
    return file.getvalue()
