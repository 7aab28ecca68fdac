"""The one image codec. An image is a float32 array (C, H, W) on [0, 1], with one channel or three."""

import io
import logging
import math
import os
import re
import threading
import warnings
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Self

import numpy as np
from PIL import Image, UnidentifiedImageError

from pipeline.data.images import npy
from pipeline.data.images.heic import read_heic
from pipeline.data.images.jxl import jxl_header, read_jxl
from pipeline.data.images.page import MAX_FLOAT_PIXELS, MAX_PIXELS, CheckSize, Page, check_size
from pipeline.data.images.pillow_reader import PILLOW_DECODERS, read_frames
from pipeline.data.images.tiff import read_tiff
from pipeline.data.images.tiff_pages import first_picture, open_tiff
from pipeline.data.images.transforms import to_bytes, to_floats
from pipeline.data.storage.location import Location
from pipeline.errors import BadRow

MAX_FILE_BYTES = 2**32
MAX_ARRAY_VALUES = 2**24
LOCKED = "the file may not be read. Change its permissions"

_SIGNATURES = {
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "JPEG": rb"\xff\xd8\xff",
    "camera raw": rb"II\*\0.{4}CR\x02|II[RU][O\0]\x08\0\0\0|IIU\0\x18\0\0\0|FUJIFILMCCD-RAW|.{4}ftypcrx ",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "WebP": rb"RIFF.{4}WEBP",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "GIF": rb"GIF8[79]a",
    "AVIF": rb"\0.{3}ftyp(?:.{4})*?avi[fs]",
    "HEIC": rb"\0.{3}ftyp(?:he[iv][cxms]|m[is]f1)",
    "JPEG 2000": rb"\0\0\0\x0cjP  \r\n\x87\n|\xff\x4f\xff\x51",
    "JPEG XL": rb"\0\0\0\x0cJXL \r\n\x87\n|\xff\x0a",
    "OpenEXR": rb"v/1\x01",
    "Photoshop": rb"8BPS\0[\x01\x02]",
    # Two letters prove nothing, so a comment or the sizes must follow.
    "PNM": rb"P[1-6]\r?\n#|P[1-3]\s+\d+\s+\d+\s[\d\s]*(?:#|\Z)|P4\s+\d+\s+\d+\n|P[56]\s+\d+\s+\d+\s+\d+\s",
}
_PATTERNS = {name: re.compile(pattern, re.DOTALL) for name, pattern in _SIGNATURES.items()}
_READABLE = ("PNG", "JPEG", "TIFF", "WebP", "BMP", "GIF", "AVIF", "HEIC", "PNM", "JPEG 2000", "JPEG XL")
_READERS = {"TIFF": read_tiff, "HEIC": read_heic, "JPEG XL": read_jxl}
_JXL_HEAD_BYTES = 2**18
"""Enough to pass the EXIF and XMP that may come before the size."""
# Images that cannot be read count too, so that they are reported and not passed over.
_EXTENSION = re.compile(
    r"\.(?:a?png|jpe?g|jpe|jfif|mpo|tiff?|webp|bmp|gif|avif|p[bgpn]m|jp[2fx]|j2[ck]"
    r"|hei[cf]|jxl|exr|psd|dng|cr[23]|nef|arw|orf|raf|rw2)\Z",
    re.IGNORECASE,
)

# What these have to say about a file ends up in BadRow, or does not matter.
for _library in ("imagecodecs", "tifffile"):
    logging.getLogger(_library).setLevel(logging.CRITICAL)


class Unreadable(bytes):
    """Stands for the content of an image that was not read. It is empty, and decoding it fails with the cause."""

    cause: str

    def __new__(cls, cause: str) -> Self:
        self = super().__new__(cls)
        self.cause = cause
        return self


def too_large(size: int) -> Unreadable:
    return Unreadable(f"the file has {size:,} bytes, past the limit of {MAX_FILE_BYTES:,}. Cut it into parts")


def read_image(file: Location) -> bytes:
    """Still encoded."""
    try:
        with file.open() as stream:
            return stream.read() if stream.size() <= MAX_FILE_BYTES else too_large(stream.size())
    except PermissionError:
        return Unreadable(LOCKED)
    except OSError:
        if file.scheme or not os.path.islink(file.path) or os.path.exists(file.path):
            raise
        return Unreadable("it is a link to a file that does not exist. Fetch that, or remove the link")


def read_array(file: Location) -> np.ndarray:
    """A .npy file of real numbers, as float32."""
    with file.open() as stream:
        header = npy.Header.of(stream.read(npy.HEAD_BYTES))
        header.check("biuf", MAX_ARRAY_VALUES)
        return header.values(stream.read_at(header.size, header.start)).astype(np.float32, order="C")


def has_image_extension(name: str) -> bool:
    return _EXTENSION.search(name) is not None


def has_image_signature(head: bytes) -> bool:
    """Whether a file's first 32 bytes are those of an image, readable here or not."""
    return format_name(head) is not None


def decode(content: bytes) -> np.ndarray:
    """The first page or frame, upright and at full depth, without its alpha. The content decides the format."""
    return to_floats(first_pixels(content))


def first_pixels(content: bytes) -> np.ndarray:
    """What `decode` gives, in its own depth."""
    name, pages = _opened(content, False, partial(check_size, limit=MAX_FLOAT_PIXELS))
    with reading(name, MAX_FLOAT_PIXELS), closing(pages):
        return next(pages).pixels


def decode_pages(content: bytes, check: CheckSize = check_size) -> Iterator[Page]:
    """Every page or frame, one at a time and in its own depth, with all that it has besides."""
    name, pages = _opened(content, True, check)
    while True:
        with reading(name, MAX_PIXELS):
            page = next(pages, None)
        if page is None:
            return
        yield page


def pixel_count(file: Location) -> int | None:
    """Of the first picture, from the header alone. None where that does not tell."""
    try:
        with file.open() as stream, _without_warnings():
            name = format_name(stream.read(32))
            stream.seek(0)
            if name == "TIFF":
                with open_tiff(stream, stream.size()) as tiff:
                    page = first_picture(tiff).page
                    return page.imagelength * page.imagewidth
            if name == "JPEG XL":
                info = jxl_header(stream.read(_JXL_HEAD_BYTES), lambda height, width: None).info
                return info.height * info.width or None
            return math.prod(Image.open(stream, formats=PILLOW_DECODERS).size)
    except Exception:
        return None


def _opened(content: bytes, whole: bool, check: CheckSize) -> tuple[str | None, Generator[Page]]:
    if not content:
        raise BadRow(content.cause if isinstance(content, Unreadable) else "the file is empty")
    name = format_name(content)
    if name and name not in _READABLE:
        raise BadRow(f"{name} files are not supported. Convert it to PNG or TIFF")
    return name, _READERS.get(name or "", read_frames)(content, whole, check)


_ignoring, _readers, _readers_lock = ExitStack(), set[object](), threading.Lock()


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Python's filters belong to the process, so threads that read at the same time share one change to them."""
    with _readers_lock:
        if not _readers:
            _ignoring.enter_context(warnings.catch_warnings(action="ignore"))
        _readers.add(own := object())
    try:
        yield
    finally:
        with _readers_lock:
            _readers.remove(own)
            if not _readers:
                _ignoring.close()


@contextmanager
def reading(name: str | None, limit: int) -> Iterator[None]:
    try:
        with _without_warnings():
            yield
    except (BadRow, MemoryError, ImportError):
        raise
    except Image.DecompressionBombError as error:
        raise BadRow(f"the image has more than the limit of {limit:,} pixels. Cut it into parts") from error
    except Exception as error:  # A damaged file makes the decoders raise nearly anything.
        if name is None:
            raise BadRow(f"the file is not an image in a supported format: {', '.join(_READABLE)}") from error
        cause = "its header cannot be read" if isinstance(error, UnidentifiedImageError) else error
        raise BadRow(f"the {name} file is damaged or cut short ({cause})") from error


def encode_png(image: np.ndarray) -> bytes:
    """Clamped to [0, 1] and rounded to 8 bits."""
    levels = to_bytes(image)
    file = io.BytesIO()
    Image.fromarray(levels[0] if len(levels) == 1 else levels.transpose(1, 2, 0)).save(file, "PNG")
    return file.getvalue()


def format_name(content: bytes) -> str | None:
    head = content[:32]
    return next((name for name, pattern in _PATTERNS.items() if pattern.match(head)), None)
