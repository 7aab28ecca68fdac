"""Writing restored pages as PNG, TIFF or JPEG, with their depth, alpha and metadata."""

import io
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from pipeline.data.images.codec import format_name
from pipeline.data.images.exif import ASCII, POINTERS, byte_order, main_fields, moved, number
from pipeline.data.images.metadata import EXIF_PREFIX
from pipeline.data.images.page import ALPHA, Page
from pipeline.data.images.png import DEFLATE_LEVEL, png_file
from pipeline.data.images.tiff import DESCRIPTIVE_TAGS
from pipeline.data.images.transforms import to_floats, white_of
from pipeline.errors import BadRow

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
Compression = Literal["deflate", "lzw", "zstd", "none"]
_WRITABLE: dict[str | None, FileFormat] = {
    "PNG": "png",
    "TIFF": "tiff",
    "JPEG": "jpeg",
    "JPEG 2000": "jp2",
    "WebP": "webp",
    "JPEG XL": "jxl",
    "BMP": "bmp",
}
JPEG_QUALITY = 95
_JPEG_SIDE, _JPEG_SEGMENT, _TIFF_BYTES = 65_500, 65_000, 2**32 - 2**26
_INCHES_A_METRE = 1 / 0.0254
_TAGS, _XMP_TAG, _HEADER = ExifTags.Base, 700, 8
_COPIED_TAGS = [tag for tag in DESCRIPTIVE_TAGS if tag not in (_TAGS.ImageDescription, _TAGS.Software)]


class PageWithProvenance(NamedTuple):
    page: Page
    record: str
    """One line that tells how the page was restored."""


class Origin(NamedTuple):
    name: str
    """The original's path below the archive."""
    sha256: str
    sidecar: bytes | None = None
    """The content of its XMP sidecar."""


class Copy(NamedTuple):
    format: FileFormat
    content: bytes
    left_out: tuple[str, ...]
    """What the original held and the copy cannot carry."""


def format_of(content: bytes) -> FileFormat | None:
    """The format that an original is in, if a copy can be written in it."""
    return _WRITABLE.get(format_name(content))


def encode_copy(
    pages: Iterator[PageWithProvenance],
    wanted: FileFormat,
    origin: Origin | None = None,
    compression: Compression = "deflate",
) -> Copy:
    return Copy(*encode_pages(pages, wanted), ())


def encode_pages(pages: Iterator[PageWithProvenance], wanted: FileFormat) -> tuple[FileFormat, bytes]:
    """What JPEG cannot hold becomes PNG, and what PNG cannot hold TIFF. Two pages at most are in memory."""
    ahead = [next(pages), *filter(None, [next(pages, None)])]
    page, record = ahead[0]
    if len(ahead) == 1 and wanted == "jpeg" and _fits_jpeg(page, record):
        return "jpeg", _jpeg(page, record)
    if len(ahead) == 1 and wanted != "tiff" and page.bits <= 16 and page.kinds in ((), (ALPHA,)):
        return "png", _png(page, record)
    order = byte_order(page.metadata.exif or b"II")
    del page
    return "tiff", _tiff(iter(lambda: ahead.pop(0) if ahead else next(pages, None), None), order)


def _samples(page: Page, bits: int) -> np.ndarray:
    """(H, W, C). What is not yet in this depth is converted a channel at a time, to spare memory."""
    dtype = {8: np.uint8, 16: np.uint16, 32: np.float32}[bits]
    if page.extra is None and page.pixels.dtype == dtype and bits < 32:
        samples = np.ascontiguousarray(page.pixels.transpose(1, 2, 0))
    else:
        planes = [*page.pixels, *(() if page.extra is None else page.extra)]
        samples = np.empty((*planes[0].shape, len(planes)), dtype)
        for index, plane in enumerate(planes):
            if plane.dtype != dtype or bits == 32:
                plane = to_floats(plane).clip(0, 1)
                plane = plane if bits == 32 else np.rint(plane * (2**bits - 1))
            samples[..., index] = plane
    return samples[..., 0] if samples.shape[2] == 1 else samples


def _fits_jpeg(page: Page, record: str) -> bool:
    segments = page.metadata.exif or b"", page.metadata.xmp_with(record), page.metadata.comment + record.encode()
    opaque = page.extra is None or (all(page.kinds) and bool((page.extra == white_of(page.extra)).all()))
    return opaque and max(page.pixels.shape) <= _JPEG_SIDE and max(map(len, segments)) <= _JPEG_SEGMENT


def _jpeg(page: Page, record: str) -> bytes:
    metadata, file = page.metadata, io.BytesIO()
    Image.fromarray(_samples(Page(page.pixels), 8)).save(
        file,
        "JPEG",
        quality=JPEG_QUALITY,
        subsampling="4:4:4",
        icc_profile=metadata.icc,
        dpi=metadata.dpi if metadata.dpi and max(metadata.dpi) < 2**16 else (0, 0),
        exif=EXIF_PREFIX + metadata.exif if metadata.exif else b"",
        xmp=metadata.xmp_with(record),
        comment=b"\n".join(filter(None, [metadata.comment, record.encode()])),
    )
    return file.getvalue()


def _png(page: Page, record: str) -> bytes:
    metadata = page.metadata
    replaced = {b"sRGB": metadata.icc, b"pHYs": metadata.dpi}
    chunks = [(kind, data) for kind, data in metadata.chunks if not replaced.get(kind)]
    if comment := metadata.comment.replace(b"\0", b"").decode(errors="backslashreplace"):
        chunks.append((b"iTXt", b"Comment\0\0\0\0\0" + comment.encode()))
    if metadata.icc:
        chunks.append((b"iCCP", b"ICC profile\0\0" + zlib.compress(metadata.icc)))
    if metadata.dpi:
        counts = (min(round(each * _INCHES_A_METRE), 2**31 - 1) for each in metadata.dpi)
        chunks.append((b"pHYs", struct.pack(">IIB", *counts, 1)))
    if metadata.exif:
        chunks.append((b"eXIf", metadata.exif))
    chunks.append((b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + metadata.xmp_with(record)))
    chunks.append((b"tEXt", b"Restored\0" + record.encode("ascii")))
    return png_file(_samples(page, page.bits), chunks)


def _tiff(pages: Iterable[PageWithProvenance], order: Any) -> bytes:
    import tifffile

    file, pointers = io.BytesIO(), []
    with tifffile.TiffWriter(file, byteorder=order) as writer:
        for page, record in pages:
            metadata, xmp = page.metadata, page.metadata.xmp_with(record)
            exif = metadata.exif if metadata.exif and byte_order(metadata.exif) == order else b""
            fields = main_fields(exif)
            # The first page's EXIF lies where it did behind its own header, so its maker notes keep their offsets.
            start = file.seek(0, io.SEEK_END)
            shift = start + file.write(bytes(start % 2)) - _HEADER
            file.write(moved(exif, shift)[_HEADER:])
            pointers.append([tag for tag in POINTERS if _HEADER <= number(exif, fields.get(tag)) < len(exif)])
            texts = {tag: each.value.rstrip(b"\0") for tag, each in fields.items() if each.kind == ASCII}
            writer.write(
                _samples(page, page.bits),
                photometric="rgb" if len(page.pixels) == 3 else "minisblack",
                planarconfig="contig",
                extrasamples=page.kinds,
                compression="zlib",
                compressionargs={"level": DEFLATE_LEVEL},
                predictor=page.bits <= 16,
                maxworkers=1,
                iccprofile=metadata.icc,
                resolution=metadata.dpi,
                resolutionunit="inch" if metadata.dpi else None,
                metadata=None,
                description=texts.get(_TAGS.ImageDescription) or metadata.comment or None,
                software=texts.get(_TAGS.Software, "scorepipe"),
                extratags=[
                    *((tag, *fields[tag][:3], False) for tag in _COPIED_TAGS if tag in fields),
                    (_TAGS.ImageHistory, "s", 0, record, False),
                    (_XMP_TAG, "B", len(xmp), xmp, False),
                    *((tag - 1, "I", 1, shift + number(exif, fields[tag]), False) for tag in pointers[-1]),
                ],
            )
            if file.tell() > _TIFF_BYTES:
                raise BadRow("its restored pages pass the 4 GB that a TIFF holds. Split it")
    # tifffile refuses the EXIF and GPS pointer tags, so each was written as its number less one. Correct that.
    file.seek(0)
    with tifffile.TiffFile(file) as written:
        places = [
            (page.tags[tag - 1].offset, tag) for page, own in zip(written.pages, pointers, strict=True) for tag in own
        ]
    for place, tag in places:
        file.seek(place)
        file.write(struct.pack(order + "H", tag))
    return file.getvalue()
