"""Reading the formats that Pillow opens. It decodes them too, except where it would lose bits."""

import io
import re
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, PngImagePlugin

from pipeline.data.images import jpeg
from pipeline.data.images.colour import from_cmyk, grey_if_neutral, in_own_depth, overshoot, scaled
from pipeline.data.images.exif import orientation_of
from pipeline.data.images.jp2 import jp2_bits, jp2_extra_kind, jp2_metadata, jp2_samples
from pipeline.data.images.left_out import LeftOut
from pipeline.data.images.metadata import Metadata
from pipeline.data.images.page import ALPHA, MAX_PIXELS, CheckSize, Page, check_pages
from pipeline.data.images.pillow_metadata import metadata_of
from pipeline.data.images.png_chunks import exif_in_text
from pipeline.data.images.profiles import srgb_profile
from pipeline.data.images.xmp import MAX_BYTES
from pipeline.errors import BadRow

# Only these see a file. Some of Pillow's others, such as EPS, start a program.
PILLOW_DECODERS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "WEBP", "AVIF", "JPEG2000")
_STRIP_PIXELS = 2**18
_INTERLACE = 28
"""The place of that flag in a PNG."""

# Pillow refuses an image of more than twice this, whatever its caller's own limit is.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2)
# It also refuses a PNG whose compressed XMP or profile passes 1 MB, as Photoshop's and a scanner's may.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, MAX_BYTES)


def read_frames(content: bytes, whole: bool, check_size: CheckSize) -> Generator[Page]:
    """Unless it is `whole`, only the first one's pixels."""
    file, left_out = io.BytesIO(content), set()
    image = Image.open(file, formats=PILLOW_DECODERS)
    check_size(image.height, image.width)
    if image.format == "JPEG":
        end = content.find(jpeg.END, file.tell(), jpeg.trailer_start(content))
        if end < 0:
            complete = jpeg.with_end_marker(content)
            image, end = Image.open(io.BytesIO(complete), formats=["JPEG"]), len(complete) - 4
        if content[end + 2 :].strip(b"\0\xff\r\n ")[2:]:
            left_out.add(LeftOut.MAP if "mp" in image.info else LeftOut.TRAILER)
    with image:
        frames, others = _frames(image) if whole else ([0], set())
        check_pages(len(frames), len(frames) * image.height * image.width)
        # Each frame of an MPO is a JPEG of its own. Those of an animation share what the file says.
        describe: Callable[[], Metadata] = partial(metadata_of, image, content)
        describe = describe if image.format == "MPO" else cache(describe)
        for frame in frames:
            image.seek(frame)
            check_size(image.height, image.width)
            page = _page(image, content, whole, lambda: describe().lacking(*left_out, *others))
            yield replace(page, pages_in_file=len(frames))


def _frames(image: Any) -> tuple[list[int], set[LeftOut]]:
    if image.format != "MPO":
        count = getattr(image, "n_frames", 1)
        return list(range(count)), {LeftOut.TIMING} if count > 1 else set()
    # A camera's JPEG may also hold previews, and maps of depth or gain.
    kinds = [entry["Attribute"]["MPType"] for entry in image.mpinfo[0xB002]]
    others = {index: kind for index, kind in enumerate(kinds) if index and not kind.startswith("Multi-Frame")}
    names = {LeftOut.PREVIEW if "Thumbnail" in kind else LeftOut.MAP for kind in others.values()}
    return [index for index in range(len(kinds)) if index not in others], names


def _page(image: ImageFile.ImageFile, content: bytes, whole: bool, describe: Callable[[], Metadata]) -> Page:
    deep = _deep_samples(image, content)
    if deep and image.tell():
        raise BadRow("an animation of more than 8 bits is not supported. Save its frames as files")
    # Pillow does not find the profiles of these, and the colours depend on them.
    if image.format in ("BMP", "GIF", "JPEG2000"):
        image.info["icc_profile"] = describe().icc
    samples, white = deep or _samples(image)
    if image.format == "PNG" and not deep and not image.tell():
        _check_rows(np.asarray(image) if image.mode == "P" else samples, content)
    samples = np.atleast_3d(samples)
    if image.mode == "CMYK":
        pixels = from_cmyk(scaled(samples, white), image.info.get("icc_profile"))
    else:
        pixels = in_own_depth(samples[..., : 3 if samples.shape[2] >= 3 else 1], white)
    orientation = _orientation(image, content, deep is not None)
    if not whole:
        return Page.upright(pixels, orientation)
    metadata = describe().lacking(*overshoot(samples))
    if image.format == "GIF":
        metadata = replace(metadata, comment=image.info.get("comment", b""))
    if image.mode == "CMYK":
        metadata = replace(metadata, icc=metadata.icc and srgb_profile()).lacking(LeftOut.INKS)
    alpha = _alpha(image, content, samples, white)
    kinds = () if alpha is None else (jp2_extra_kind(content) if image.format == "JPEG2000" else ALPHA,)
    bits = 32 if samples.dtype.kind == "f" else 16 if white > 255 else 8
    page = Page.upright(pixels, orientation, bits, alpha, kinds, metadata)
    return replace(page, jpeg_steps=jpeg.quantisation_steps(image))


def _orientation(image: Image.Image, content: bytes, deep: bool) -> Any:
    if image.format == "JPEG2000":
        return orientation_of(jp2_metadata(content, b"").exif or b"")
    try:
        # To find EXIF data behind a PNG's pixels, Pillow would decode them, which is done already if they are deep.
        needless = deep and image.format == "PNG" and not _may_have_chunks_after_pixels(content)
        stated = (Image.Image.getexif(image) if needless else image.getexif()).get(ExifTags.Base.Orientation)
        return stated or (None if "exif" in image.info else orientation_of(exif_in_text(image.info)))
    except Exception:  # Broken EXIF data is common, and the pixels are sound.
        return None


def _may_have_chunks_after_pixels(content: bytes) -> bool:
    start = content.rfind(b"IDAT")
    return content[start + int.from_bytes(content[start - 4 : start]) + 12 :][:4] != b"IEND"


def _check_rows(samples: np.ndarray, content: bytes) -> None:
    """Pillow leaves the rows that a PNG's data lacks at zero. Where the last ones are zero, libpng has to agree."""
    # An interlaced file ends with its odd rows, so the last row alone does not tell, and a single row nothing.
    if not all(row.any() for row in samples[-2:]) or (len(samples) == 1 and content[_INTERLACE]):
        import imagecodecs

        imagecodecs.png_decode(content)


def _alpha(image: Image.Image, content: bytes, samples: np.ndarray, white: int) -> np.ndarray | None:
    if not image.has_transparency_data:
        return None
    if samples.shape[2] in (2, 4):
        return in_own_depth(samples[..., -1:], white)
    if image.format == "PNG" and image.mode != "P" and not image.tell():
        import imagecodecs

        # One colour stands for transparent. Pillow misses it at some depths.
        samples = imagecodecs.png_decode(content)
        return in_own_depth(samples[..., -1:], np.iinfo(samples.dtype).max)
    return in_own_depth(np.asarray(image.convert("RGBA"))[..., 3:], 255)


def _samples(image: Image.Image) -> tuple[np.ndarray, int]:
    """The samples, and the value of white."""
    if image.mode in ("P", "PA") or image.format == "GIF":
        return grey_if_neutral(np.asarray(image.convert("RGB")), image.info.get("icc_profile")), 255
    if image.format == "BMP" and image.mode in ("1", "L") and image.info["icc_profile"]:
        return np.asarray(image.convert("RGB")), 255
    if image.mode == "I":
        return np.asarray(image).astype(np.uint16), 65535
    return _as_array(image), {"1": 1, "F": 1, "I;16": 65535}.get(image.mode, 255)


def _as_array(image: Image.Image) -> np.ndarray:
    """It is filled in strips. Pillow's own conversion would make two copies of the whole, and the last is read-only."""
    first, step = np.asarray(image.crop((0, 0, image.width, 1))), 1 + _STRIP_PIXELS // image.width
    samples = np.empty((image.height, *first.shape[1:]), first.dtype)
    for top in range(0, image.height, step):
        samples[top : top + step] = image.crop((0, top, image.width, min(top + step, image.height)))
    return samples


def _deep_samples(image: ImageFile.ImageFile, content: bytes) -> tuple[np.ndarray, int] | None:
    """Like `_samples`, for the files whose depth Pillow would change. None for the others."""
    match image.format:
        case "PNG" if content[24] == 16 and image.mode != "I;16":
            import imagecodecs

            return imagecodecs.png_decode(content), 65535
        case "JPEG2000" if image.mode not in ("P", "PA") and (bits := jp2_bits(content)) != 8:
            return jp2_samples(content), 2**bits - 1
        case "AVIF" if (flags := content[content.index(b"av1C") + 6]) & 0x40:
            import imagecodecs

            # The AV1 configuration box has a bit for more than 8, then one for 12 rather than 10.
            return imagecodecs.avif_decode(content, index=0), 4095 if flags & 0x20 else 1023
        case "PPM" if image.mode in ("RGB", "I") and isinstance(details := image.tile[0].args, tuple):
            white, body = int(details[1]), content[image.tile[0].offset :]
            shape = (image.height, image.width, len(image.getbands()))
            if white > 255:
                if image.tile[0].codec_name == "ppm_plain":
                    values = np.array(re.sub(rb"#.*", b"", body).split(), np.uint16)
                else:
                    values = np.frombuffer(body, ">u2", np.prod(shape))
                return values.reshape(shape).clip(0, white), white
    return None
