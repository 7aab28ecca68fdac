"""Reading TIFF. tifffile keeps every depth, and does not print as libtiff does."""

import io
import struct
from collections.abc import Generator
from itertools import islice
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from pipeline.data.images.colour import from_cmyk, from_lab, grey_if_neutral, in_own_depth, scaled, srgb_profile
from pipeline.data.images.exif import of_tiff_page
from pipeline.data.images.metadata import Metadata
from pipeline.data.images.page import MAX_FLOAT_PIXELS, MAX_PAGES, MAX_PIXELS, CheckSize, Page, check_pages
from pipeline.data.images.transforms import white_of
from pipeline.errors import BadRow

DESCRIPTIVE_TAGS = (269, 270, 271, 272, 285, 297, 305, 306, 315, 316, 318, 319, 18246, 33432, *range(40091, 40096))
"""Document, description, make, model, page name and number, software, date, artist, host, white point, primaries,
rating, copyright, and Windows' title to subject: the same in EXIF."""
# Bits per sample, strip offsets and sizes, palette, tile offsets and sizes, sample format, JPEG tables, ICC profile.
_PIXEL_TAGS = {258, 273, 279, 320, 324, 325, 339, 347, 34675}
_COLOUR_SAMPLES = {"MINISBLACK": 1, "MINISWHITE": 1, "PALETTE": 1, "SEPARATED": 4}
_UNITS_AN_INCH = {2: 1.0, 3: 2.54}
_BUFFER_BYTES = 2**24
"""tifffile would otherwise copy 256 MB of the file at a time."""


def read_tiff(content: bytes, whole: bool, check_size: CheckSize) -> Generator[Page]:
    """Unless it is `whole`, only the first page's pixels."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content), is_lsm=False, is_ndpi=False, is_scanimage=False) as file:
        if not file.pages:
            raise ValueError("it has no first page")
        first = file.pages.first
        if first.is_dng or (first.is_reduced and first.subifds):
            # The first page of these is a thumbnail.
            raise BadRow("camera raw files, and others that start with a thumbnail, are not supported. Convert it")
        pages = _true_pages(file, content) if whole else [first]
        for page in pages:
            check_size(page.imagelength, page.imagewidth)
            most = 5 * (MAX_PIXELS if whole else MAX_FLOAT_PIXELS)
            if max(page.size, np.prod(page.chunks, dtype=float)) > most:
                raise BadRow(f"the image holds more than the limit of {most:,} samples. Cut it into parts")
            if _is_cut_short(page, content):
                raise ValueError("a part of it is missing")
        for page in pages:
            yield _page(page, content, whole)


def _true_pages(file: Any, content: bytes) -> list[Any]:
    """Without thumbnails, the levels of a pyramid, and masks."""
    pages = list(islice(file.pages, MAX_PAGES + 1))
    check_pages(len(pages), sum(page.imagelength * page.imagewidth for page in pages))
    last, layout = pages[-1], file.tiff
    (count,) = struct.unpack_from(layout.tagnoformat, content, last.offset)
    # tifffile stops quietly at a page that it cannot reach.
    if struct.unpack_from(layout.offsetformat, content, last.offset + layout.tagnosize + count * layout.tagsize)[0]:
        raise ValueError(f"what follows page {len(pages)} is missing")
    if any(page.imagedepth > 1 for page in pages) or (file.imagej_metadata or {}).get("images", 0) > len(pages):
        raise BadRow("a TIFF that holds a volume in one page is not supported. Save each slice as a page")
    return [page for page in pages if not (page.is_reduced or page.is_mask)] or pages[:1]


def _page(page: Any, content: bytes, whole: bool) -> Page:
    # Unsqueezed, the axes are planes, depth, height, width and interleaved samples.
    planes = page.asarray(squeeze=False, maxworkers=1, buffersize=_BUFFER_BYTES)[:, 0]
    samples = planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)
    pixels, orientation = _colours(samples, page), page.tags.valueof("Orientation")
    if not whole:
        return Page.upright(pixels, orientation)
    space, floats = _space(page), samples.dtype.kind == "f"
    others = samples[..., _COLOUR_SAMPLES.get(space, 3) :]
    extra = in_own_depth(others, 1 if floats else 2**page.bitspersample - 1) if others.size else None
    kinds = (*map(int, page.extrasamples), *[0] * others.shape[2])[: others.shape[2]]
    bits = 32 if floats else 16 if page.bitspersample > 8 else 8
    converted = space == "CIELAB" or (space == "SEPARATED" and page.iccprofile)
    # The description of these holds the layout of the file's pages.
    xmp, layout = page.tags.valueof("XMP"), page.is_shaped or page.is_imagej or page.is_ome
    metadata = Metadata(
        srgb_profile() if converted else page.iccprofile,
        _dpi(page),
        of_tiff_page(
            content, page.offset, set(DESCRIPTIVE_TAGS) - ({ExifTags.Base.ImageDescription} if layout else set())
        ),
        xmp.encode() if isinstance(xmp, str) else xmp if isinstance(xmp, bytes) else None,
    )
    return Page.upright(pixels, orientation, bits, extra, kinds, metadata)


def _space(page: Any) -> str:
    return getattr(page.photometric, "name", page.photometric)


def _dpi(page: Any) -> tuple[float, float] | None:
    unit = _UNITS_AN_INCH.get(page.tags.valueof("ResolutionUnit", 2))
    across, down = (page.tags.valueof(name, (0, 0)) for name in ("XResolution", "YResolution"))
    if not (unit and isinstance(across, tuple) and isinstance(down, tuple) and all((*across, *down))):
        return None
    return unit * across[0] / across[1], unit * down[0] / down[1]


def _is_cut_short(page: Any, content: bytes) -> bool:
    """tifffile would fill missing strips with black, and go on without a tag that it cannot read."""
    if len(page.dataoffsets) < np.prod(page.chunked):
        return True
    layout = page.parent.tiff
    (count,) = struct.unpack_from(layout.tagnoformat, content, page.offset)
    entries = (page.offset + layout.tagnosize + index * layout.tagsize for index in range(count))
    listed = {struct.unpack_from(layout.byteorder + "H", content, entry)[0] for entry in entries}
    ends = (start + size for start, size in zip(page.dataoffsets, page.databytecounts, strict=True))
    return any(code not in page.tags for code in listed & _PIXEL_TAGS) or max(ends) > len(content)


def _colours(samples: np.ndarray, page: Any) -> np.ndarray:
    space, bands = _space(page), samples.shape[2]
    if space == "PALETTE":
        # Some writers put 8-bit values into the 16-bit table, in its low byte or in its high one.
        white = 255 if page.colormap.max() <= 255 else 65535 if (page.colormap % 256).any() else 255 * 256
        return in_own_depth(grey_if_neutral(page.colormap.T.take(samples[..., 0], axis=0), page.iccprofile), white)
    white = 1 if samples.dtype.kind == "f" else 2**page.bitspersample - 1
    if space in ("MINISBLACK", "MINISWHITE") and bands <= 2:
        grey = in_own_depth(samples[..., :1], white)
        return grey if space == "MINISBLACK" else white_of(grey) - grey
    # The JPEG decoder has turned YCbCr into RGB.
    if bands >= 3 and (space == "RGB" or (space == "YCBCR" and page.compression in (6, 7) and page.planarconfig == 1)):
        return in_own_depth(samples[..., :3], white)
    if space == "YCBCR" and bands == 3 and white == 255:
        return in_own_depth(np.asarray(Image.fromarray(samples, "YCbCr").convert("RGB")), white)
    if space == "SEPARATED" and bands >= 4:
        return from_cmyk(scaled(samples[..., :4], white), page.iccprofile)
    if space == "CIELAB" and bands >= 3 and white in (255, 65535):
        chroma = samples[..., 1:3].astype(f"i{samples.itemsize}") * np.float32(256 / (white + 1))
        return from_lab(100 * scaled(samples[..., 0], white), chroma[..., 0], chroma[..., 1])
    raise BadRow(f"a TIFF of {bands} {space} samples a pixel is not supported. Save it as grey or RGB")
