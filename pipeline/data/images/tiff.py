"""Reading TIFF. tifffile keeps every depth, and does not print as libtiff does."""

import io
import struct
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from PIL import Image

from pipeline.data.images import dng
from pipeline.data.images.colour import from_cmyk, from_lab, grey_if_neutral, in_own_depth, overshoot, scaled
from pipeline.data.images.left_out import LeftOut
from pipeline.data.images.page import ALPHA, MAX_FLOAT_PIXELS, MAX_PIXELS, CheckSize, Page, check_pages
from pipeline.data.images.profiles import srgb_profile
from pipeline.data.images.tiff_metadata import tiff_metadata
from pipeline.data.images.tiff_pages import Picture, first_picture, open_tiff, pictures
from pipeline.data.images.transforms import white_of
from pipeline.errors import BadRow

# Bits per sample, strip offsets and sizes, palette, tile offsets and sizes, sample format, JPEG tables, ICC profile.
_PIXEL_TAGS = {258, 273, 279, 320, 324, 325, 339, 347, 34675}
_COLOUR_SAMPLES = {"MINISBLACK": 1, "MINISWHITE": 1, "PALETTE": 1, "SEPARATED": 4}
_OLD_JPEG = 6
_UNDOING = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_90"}
_UNDOING |= {7: "TRANSVERSE", 8: "ROTATE_270"}
_BUFFER_BYTES = 2**24
"""tifffile would otherwise copy 256 MB of the file at a time."""


def read_tiff(content: bytes, whole: bool, check_size: CheckSize) -> Generator[Page]:
    """Unless it is `whole`, only the first picture's pixels."""
    with open_tiff(io.BytesIO(content), len(content)) as file:
        found = pictures(file) if whole else [first_picture(file)]
        check_pages(len(found), sum(each.page.imagelength * each.page.imagewidth for each in found) if whole else 0)
        for page in (part for each in found for part in (each.parts if whole else [each.page])):
            check_size(page.imagelength, page.imagewidth)
            most = 5 * (MAX_PIXELS if whole else MAX_FLOAT_PIXELS)
            if max(page.size, np.prod(page.chunks, dtype=float)) > most:
                raise BadRow(f"the image holds more than the limit of {most:,} samples. Cut it into parts")
            if _is_cut_short(page, content):
                raise ValueError("a part of it is missing")
        in_pillow = cache(partial(Image.open, io.BytesIO(content), formats=("TIFF",)))
        for picture in found:
            yield replace(_page(picture, content, whole, in_pillow), pages_in_file=len(found))


def tiff_values(content: bytes, most: int) -> np.ndarray | None:
    """(C, H, W): the first picture's samples as they are stored, or None if they are a palette's, inks or the like."""
    with open_tiff(io.BytesIO(content), len(content)) as file:
        page = first_picture(file).page
        if _space(page) not in ("MINISBLACK", "MINISWHITE", "RGB") or page.compression == _OLD_JPEG:
            return None
        series = next((each for each in file.series if each.keyframe.offset == page.offset), None)
        pages = [page] if series is None else list(series.pages)
        # tifffile, ImageJ and OME store channels as pages, and say so. Q is tifffile's letter for an unnamed axis.
        if series is not None and series.size > page.size and (len(series.shape) > 3 or series.axes[0] not in "CQS"):
            raise BadRow(f"the TIFF is a stack of the shape {list(series.shape)}. Save each slice as a file")
        if max(len(pages) * page.size, np.prod(page.chunks, dtype=float)) > most:
            raise BadRow(f"the image holds more than the limit of {most:,} samples. Cut it into parts")
        if series is not None and len(pages) * page.size != series.size:
            raise ValueError("a part of it is missing")
        pages = [each.aspage() for each in pages]
        if any(_is_cut_short(each, content) for each in pages):
            raise ValueError("a part of it is missing")
        samples = np.concatenate([_samples(each) for each in pages], axis=2)
        if samples.dtype.kind in "bu":
            if len(pages) == 1 and tuple(page.extrasamples) in ((1,), (ALPHA,)):
                samples = samples[..., :-1]
            samples = _white(page) - samples if _space(page) == "MINISWHITE" else samples
        return Page.upright(samples, page.tags.valueof("Orientation")).pixels


def _page(picture: Picture, content: bytes, whole: bool, in_pillow: Callable[[], Image.Image]) -> Page:
    page, cover, space = picture.page, picture.cover, _space(picture.page)
    orientation, profile = page.tags.valueof("Orientation") or cover.tags.valueof("Orientation"), None
    if page.compression == _OLD_JPEG and not page.is_subifd:
        samples = pixels = _old_jpeg(in_pillow(), page)
    elif page.photometric == dng.LINEAR_RAW:
        samples = dng.cropped(_samples(page), page)
        pixels, profile = dng.developed(samples, page, cover)
    else:
        pixels = _colours(samples := _samples(page), page)
    if not whole:
        return Page.upright(pixels, orientation)
    others = samples[..., _COLOUR_SAMPLES.get(space, 3 if samples.shape[2] >= 3 else 1) :]
    extra = in_own_depth(others, _white(page)) if others.size else None
    kinds = (*map(int, page.extrasamples), *[0] * others.shape[2])[: others.shape[2]]
    metadata = tiff_metadata(picture, content).lacking(*overshoot(samples))
    mask, infrared = (None if each is None else _plane(each, page) for each in (picture.mask, picture.infrared))
    if mask is not None:
        extra, kinds = mask if extra is None else np.dstack([extra, mask]), (*kinds, ALPHA)
    if space in ("CIELAB", "SEPARATED"):
        converted = space == "CIELAB" or page.iccprofile
        metadata = replace(metadata, icc=srgb_profile() if converted else None).lacking(LeftOut.INKS)
    elif page.photometric == dng.LINEAR_RAW:
        metadata = replace(metadata, icc=profile or page.iccprofile)
    bits = 32 if samples.dtype.kind == "f" else 16 if page.bitspersample > 8 or space == "LINEAR_RAW" else 8
    return Page.upright(pixels, orientation, bits, extra, kinds, metadata, infrared)


def _samples(page: Any) -> np.ndarray:
    # Unsqueezed, the axes are planes, depth, height, width and interleaved samples.
    planes = page.asarray(squeeze=False, maxworkers=1, buffersize=_BUFFER_BYTES)[:, 0]
    return planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)


def _plane(page: Any, owner: Any) -> np.ndarray:
    """A mask or an infrared scan, cropped as its picture is."""
    samples = dng.cropped(_samples(page), owner) if owner.photometric == dng.LINEAR_RAW else _samples(page)
    plane = in_own_depth(samples, _white(page))
    return white_of(plane) - plane if _space(page) == "MINISWHITE" else plane


def _old_jpeg(image: Image.Image, page: Any) -> np.ndarray:
    """TIFF 6.0's JPEG, whose tables lie apart from its data. Of our libraries, only Pillow's libtiff joins them."""
    image.seek(page.index)
    shown = image.convert("L" if page.samplesperpixel == 1 else "RGB")
    # Pillow has turned it, and every page is turned later, along with its metadata.
    undoing = _UNDOING.get(page.tags.valueof("Orientation"))
    return np.atleast_3d(np.asarray(shown.transpose(Image.Transpose[undoing]) if undoing else shown))


def _white(page: Any) -> int:
    return 1 if page.dtype.kind == "f" else 2**page.bitspersample - 1


def _space(page: Any) -> str:
    return getattr(page.photometric, "name", page.photometric)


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
    white = _white(page)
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
