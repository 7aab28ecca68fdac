"""Writing a TIFF of any number of pages, each with its EXIF, its XMP and its infrared scan."""

import io
import struct
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
from PIL import ExifTags

from pipeline.data.images.exif import ASCII, POINTERS, main_fields, moved, number
from pipeline.data.images.page import Page
from pipeline.data.images.png import DEFLATE_LEVEL
from pipeline.data.images.tiff_metadata import DESCRIPTIVE_TAGS, XMP_TAG
from pipeline.errors import BadRow

Compression = Literal["deflate", "lzw", "zstd", "none"]
_OPTIONS: dict[Compression, dict[str, Any]] = {
    "deflate": {"compression": "zlib", "compressionargs": {"level": DEFLATE_LEVEL}},
    "lzw": {"compression": "lzw"},
    "zstd": {"compression": "zstd"},
    "none": {},
}
_MOST_BYTES, _STRIP_BYTES = 2**32 - 2**26, 2**18
_TAGS, _HEADER, _MASK, _PADDING = ExifTags.Base, 8, 4, 0xEA1C
_COPIED_TAGS = [tag for tag in DESCRIPTIVE_TAGS if tag not in (_TAGS.ImageDescription, _TAGS.Software)]
_FIRST_OTHER = _TAGS.Rating
"""The tags before it describe the picture, and are copied, or else tell how its pixels were stored."""


def has_other_tags(exif: bytes) -> bool:
    """Whether its main directory has tags that `tiff_file` does not copy. Windows adds padding."""
    others = main_fields(exif).keys() - {*DESCRIPTIVE_TAGS, *POINTERS, _PADDING}
    return max(others, default=0) >= _FIRST_OTHER


def tiff_file(pages: Iterable[tuple[Page, bytes, str]], order: Any, compression: Compression) -> bytes:
    """Each page comes with its XMP and its record. Its EXIF is in this byte order."""
    import tifffile

    file = io.BytesIO()
    pointers: list[Sequence[int] | None] = []
    with tifffile.TiffWriter(file, byteorder=order) as writer:

        def write(samples: np.ndarray, page: Page, **tags: Any) -> None:
            if compression == "none":
                _check_size(file.tell() + samples.nbytes)
            writer.write(
                samples,
                planarconfig="contig",
                predictor=compression != "none" and samples.dtype.kind != "f",
                rowsperstrip=max(1, _STRIP_BYTES // samples[0].nbytes),
                maxworkers=1,
                resolution=page.metadata.dpi,
                resolutionunit="inch" if page.metadata.dpi else None,
                metadata=None,
                **_OPTIONS[compression],
                **tags,
            )
            _check_size(file.tell())

        for page, xmp, record in pages:
            exif = page.metadata.exif or b""
            fields = main_fields(exif)
            # The first page's EXIF lies where it did behind its own header, so its maker notes keep their offsets.
            start = file.seek(0, io.SEEK_END)
            shift = start + file.write(bytes(start % 2)) - _HEADER
            file.write(moved(exif, shift)[_HEADER:])
            pointers.append(own := [tag for tag in POINTERS if _HEADER <= number(exif, fields.get(tag)) < len(exif)])
            texts = {tag: each.value.rstrip(b"\0") for tag, each in fields.items() if each.kind == ASCII}
            write(
                page.samples(page.bits),
                page,
                photometric="rgb" if len(page.pixels) == 3 else "minisblack",
                extrasamples=page.kinds,
                iccprofile=page.metadata.icc,
                description=texts.get(_TAGS.ImageDescription) or page.metadata.comment or None,
                software=texts.get(_TAGS.Software, "scorepipe"),
                extratags=[
                    *((tag, *fields[tag][:3], False) for tag in _COPIED_TAGS if tag in fields),
                    (_TAGS.ImageHistory, "s", 0, record, False),
                    (XMP_TAG, "B", len(xmp), xmp, False),
                    *((tag - 1, "I", 1, shift + number(exif, fields[tag]), False) for tag in own),
                ],
            )
            if page.infrared is not None:
                write(page.infrared[0], page, photometric="minisblack", subfiletype=0, software=False)
                pointers.append(None)
    _correct_tags(file, order, pointers)
    return file.getvalue()


def _check_size(size: int) -> None:
    if size > _MOST_BYTES:
        raise BadRow("its restored pages pass the 4 GB that a TIFF holds. Split it")


def _correct_tags(file: io.BytesIO, order: str, pointers: list[Sequence[int] | None]) -> None:
    """tifffile refuses the EXIF and GPS pointer tags, so each was written as its number less one.

    It also refuses to call a grey page a mask, which is how scanners mark infrared. Such a page has None here.
    """
    import tifffile

    file.seek(0)
    changes = []
    with tifffile.TiffFile(file) as written:
        for page, own in zip(written.pages, pointers, strict=True):
            if own is None:
                changes.append((page.tags["NewSubfileType"].valueoffset, struct.pack(order + "I", _MASK)))
            changes += [(page.tags[tag - 1].offset, struct.pack(order + "H", tag)) for tag in own or ()]
    for place, value in changes:
        file.seek(place)
        file.write(value)
