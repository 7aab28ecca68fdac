"""Reading every format but TIFF. Pillow does it, except where it would lose bits."""

import io
import re
from collections.abc import Generator
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

from pipeline.data.images.colour import from_cmyk, grey_if_neutral, in_own_depth, scaled, srgb_profile
from pipeline.data.images.exif import main_fields, number, resolution
from pipeline.data.images.metadata import EXIF_PREFIX, Metadata, png_chunks
from pipeline.data.images.page import ALPHA, MAX_PIXELS, CheckSize, Page, check_pages
from pipeline.errors import BadRow

# Only these see a file. Some of Pillow's others, such as EPS, start a program.
PILLOW_DECODERS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "WEBP", "AVIF", "JPEG2000")
_KEPT_CHUNKS = (b"gAMA", b"cHRM", b"sRGB", b"cICP", b"pHYs", b"tEXt", b"zTXt", b"iTXt")
_REWRITTEN_TEXTS = (b"XML:com.adobe.xmp\0", b"Raw profile type exif\0", b"Raw profile type APP1\0")

# Pillow refuses an image of more than twice this, whatever its caller's own limit is.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2)


def read_frames(content: bytes, whole: bool, check_size: CheckSize) -> Generator[Page]:
    """Unless it is `whole`, only the first one's pixels."""
    file = io.BytesIO(content)
    with Image.open(file, formats=PILLOW_DECODERS) as image:
        check_size(image.height, image.width)
        # An unfinished download is filled up with zeros, which libjpeg decodes as if they were the picture.
        if image.format == "JPEG" and content.find(b"\xff\xd9", file.tell()) < 0:
            raise ValueError("its end marker is missing")
        frames = _frames(image) if whole else [0]
        check_pages(len(frames), len(frames) * image.height * image.width)
        for frame in frames:
            image.seek(frame)
            check_size(image.height, image.width)
            yield _page(image, content, whole)


def _frames(image: Any) -> list[int]:
    if image.format != "MPO":
        return list(range(getattr(image, "n_frames", 1)))
    # A camera's JPEG may also hold previews, and maps of depth or gain.
    kinds = [entry["Attribute"]["MPType"] for entry in image.mpinfo[0xB002]]
    return [index for index, kind in enumerate(kinds) if not index or kind.startswith("Multi-Frame")]


def _page(image: ImageFile.ImageFile, content: bytes, whole: bool) -> Page:
    deep = _deep_samples(image, content)
    if deep and image.tell():
        raise BadRow("an animation of more than 8 bits is not supported. Save its frames as files")
    samples, white = deep or _samples(image)
    if image.format == "PNG" and not deep and not image.tell():
        _check_rows(np.asarray(image) if image.mode == "P" else samples, content)
    samples = np.atleast_3d(samples)
    if image.mode == "CMYK":
        pixels = from_cmyk(scaled(samples, white), image.info.get("icc_profile"))
    else:
        pixels = in_own_depth(samples[..., : 3 if samples.shape[2] >= 3 else 1], white)
    try:
        # To find EXIF data behind a PNG's pixels, Pillow would decode them, which is done already if they are deep.
        needless = deep and image.format == "PNG" and not _may_have_chunks_after_pixels(content)
        orientation = (Image.Image.getexif(image) if needless else image.getexif()).get(ExifTags.Base.Orientation)
    except Exception:  # Broken EXIF data is common, and the pixels are sound.
        orientation = None
    if not whole:
        return Page.upright(pixels, orientation)
    alpha = _alpha(image, content, samples, white)
    bits = 32 if samples.dtype.kind == "f" else 16 if white > 255 else 8
    return Page.upright(pixels, orientation, bits, alpha, () if alpha is None else (ALPHA,), _metadata(image, content))


def _may_have_chunks_after_pixels(content: bytes) -> bool:
    start = content.rfind(b"IDAT")
    return content[start + int.from_bytes(content[start - 4 : start]) + 12 :][:4] != b"IEND"


def _check_rows(samples: np.ndarray, content: bytes) -> None:
    """Pillow leaves the rows that a PNG's data lacks at zero. Where the last ones are zero, libpng has to agree."""
    # An interlaced file ends with its odd rows, so the last row alone does not tell.
    if not all(row.any() for row in samples[-2:]):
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


def _metadata(image: Image.Image, content: bytes) -> Metadata:
    info = image.info
    icc = info.get("icc_profile") or None
    exif = info.get("exif") or (image.getexif().tobytes() if "Raw profile type exif" in info else b"")
    exif, comment = exif.removeprefix(EXIF_PREFIX), info.get("comment") if image.format != "PNG" else None
    # Pillow makes one up for a JPEG that has none.
    own = info.get("dpi") if image.format not in ("JPEG", "MPO") or info.get("jfif_unit") else None
    chunks = png_chunks(content) if image.format == "PNG" else ()
    return Metadata(
        icc and srgb_profile() if image.mode == "CMYK" else icc,
        _stated_dpi(own, resolution(exif)),
        exif or None,
        info.get("xmp") or None,
        tuple((kind, data) for kind, data in chunks if kind in _KEPT_CHUNKS and not data.startswith(_REWRITTEN_TEXTS)),
        comment or b"",
    )


def _stated_dpi(*claims: Any) -> tuple[float, float] | None:
    """The first valid resolution. Any other is preferred to 72 dpi, which is often a placeholder."""
    sound = [(float(each[0]), float(each[1])) for each in claims if each and all(0 < side < 10**6 for side in each)]
    return min(sound, key=lambda each: round(each[0]) == 72, default=None)


def _samples(image: Image.Image) -> tuple[np.ndarray, int]:
    """The samples, and the value of white."""
    if image.mode in ("P", "PA") or image.format == "GIF":
        return grey_if_neutral(np.asarray(image.convert("RGB")), image.info.get("icc_profile")), 255
    if image.mode == "I":
        return np.asarray(image).astype(np.uint16), 65535
    return np.asarray(image), {"1": 1, "F": 1, "I;16": 65535}.get(image.mode, 255)


def _deep_samples(image: ImageFile.ImageFile, content: bytes) -> tuple[np.ndarray, int] | None:
    """Like `_samples`, for the files of more than 8 bits, which Pillow would cut to 8. None for the others."""
    match image.format:
        case "PNG" if content[24] == 16 and image.mode != "I;16":
            import imagecodecs

            return imagecodecs.png_decode(content), 65535
        case "JPEG2000" if (bits := content[content.index(b"\xff\x4f\xff\x51") + 42] + 1) > 8:
            import imagecodecs

            return imagecodecs.jpeg2k_decode(content), 2**bits - 1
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


def read_heic(content: bytes, whole: bool, check_size: CheckSize) -> Generator[Page]:
    try:
        import pillow_heif
    except ImportError as error:
        raise BadRow("HEIC files need an extra. Run: pip install 'scorepipe[heic]'") from error

    file = pillow_heif.open_heif(content, convert_hdr_to_8bit=False)
    images = sorted(file, key=lambda image: not image.info["primary"])[: None if whole else 1]
    check_pages(len(images), sum(image.size[0] * image.size[1] for image in images))
    for image in images:
        check_size(*image.size[::-1])
        samples, info = np.atleast_3d(image), image.info
        # libheif has turned the picture, and has moved 10 or 12 bits to the top of 16.
        white = 255 if samples.dtype == np.uint8 else 2**16 - 2 ** (16 - info["bit_depth"])
        colours, exif = 3 if samples.shape[2] >= 3 else 1, (info.get("exif") or b"").removeprefix(EXIF_PREFIX)
        alpha = in_own_depth(samples[..., colours:], white) if image.has_alpha else None
        kinds = (1 if image.premultiplied_alpha else ALPHA,) if image.has_alpha else ()
        metadata = Metadata(info.get("icc_profile") or None, resolution(exif), exif or None, info.get("xmp"))
        turned = number(exif, main_fields(exif).get(ExifTags.Base.Orientation)) in (5, 6, 7, 8)
        pixels = in_own_depth(samples[..., :colours], white)
        yield Page.upright(pixels, None, 8 * samples.itemsize, alpha, kinds, metadata.reshaped(turned))
