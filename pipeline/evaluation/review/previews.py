"""The pictures that the review page shows of one file, and how much its restoration changed it.

Pixels are (C, H, W) in their own depth. They are read in strips, so no step makes a full-size copy as floats.
"""

import hashlib
import io
import math
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageCms

from pipeline.data.images.page import Page
from pipeline.data.images.profiles import cicp_profile
from pipeline.data.images.transforms import to_bytes, to_floats, with_channels
from pipeline.evaluation.review.detail import detail

Side = Literal["before", "after"]

PICTURES = "review/pictures"
THUMBNAIL_SIDE, FRAME_SIDE = 256, 800
MAX_FULL_PIXELS = 150_000_000
"""A full-size preview of more pixels is reduced by a whole factor, since a browser holds it at 4 bytes a pixel."""
STORED_DETAIL_PIXELS = 2**24
"""Past this size, the report's part of a picture is stored too, so that the driver need not decode the whole."""
_JPEG_SIDE, _JPEG_BLOCK = 65_500, 16
_STRIP_SAMPLES, _SMALL_PROFILE_BYTES = 2**18, 4096
_COLOUR_CHUNKS = (b"gAMA", b"cHRM", b"cICP")
_ENDINGS = {
    "thumbnail": ".jpg",
    "frames": ".frames.jpg",
    "mask": ".mask.png",
    "before": ".before.jpg",
    "after": ".after.jpg",
    "detail": ".detail.png",
}


def preview_key(file_id: str) -> str:
    """The name that a file's previews share. Its first two characters are their folder."""
    return hashlib.sha256(file_id.encode(errors="surrogateescape")).hexdigest()[:20]


def _paths(file_id: str) -> dict[str, str]:
    key = preview_key(file_id)
    return {name: f"{PICTURES}/{key[:2]}/{key}{ending}" for name, ending in _ENDINGS.items()}


def preview_paths(file_id: str) -> list[str]:
    """Every path below the output that `previews` may give for this file."""
    return list(_paths(file_id).values())


def detail_path(file_id: str) -> str:
    return _paths(file_id)["detail"]


def previews(
    file_id: str, before: Page, after: Page, observed: np.ndarray | None, full_size: Collection[Side]
) -> tuple[dict[str, bytes], dict[str, Any]]:
    """The files to write, by their path below the output, and the description that the page needs of them.

    `observed` is False where the picture was masked. `full_size` names the real files that a browser cannot open.
    """
    pages: dict[Side, Page] = {"before": before, "after": after}
    gain = _gain(before.pixels)
    frames, profile = _in_one_colour_space(_frames([before, after], gain), [_profile(before), _profile(after)])
    size, thumbnail = frames[1].size, frames[1].copy()
    thumbnail.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR, reducing_gap=1)
    files = {"thumbnail": _jpeg(thumbnail, 80, icc_profile=profile)}
    description: dict[str, Any] = {"frame": list(size), "original": list(_size(before.pixels))}
    if observed is not None:
        observed = observed.reshape(-1, *observed.shape[-2:])
        marks = _marks(observed, _factor(_size(observed), FRAME_SIDE))
        frames.append(marks.resize(size, Image.Resampling.NEAREST))
        files["mask"] = _encoded(_marks(observed, _full_factor(observed)), "PNG", compress_level=1)
        description["mask"] = True
    files["frames"] = _jpeg(_stacked(frames), 85, icc_profile=profile)
    # A browser obeys a PNG's gamma and primaries, which no JPEG can carry. Two JPEGs at least agree with each other.
    if full_size and any(kind in _COLOUR_CHUNKS for page in pages.values() for kind, _ in page.metadata.chunks):
        full_size = pages.keys()
    if gain > 1:
        full_size, description["gain"] = pages.keys(), gain
    for side in sorted(full_size):
        pixels, profile = pages[side].pixels, _profile(pages[side])
        files[side] = _jpeg(_reduced(pixels, _full_factor(pixels), gain), 92, subsampling="4:4:4", icc_profile=profile)
        description.setdefault("full", []).append(side)
    if after.pixels[0].size > STORED_DETAIL_PIXELS:
        files["detail"] = _encoded(_reduced(detail(before.pixels, after.pixels), 1, 1), "PNG", compress_level=1)
    paths = _paths(file_id)
    return {paths[name]: content for name, content in files.items()}, description


def over_own_white(details: Mapping[str, Any]) -> float:
    """The factor from a file's full scale to its picture's, which is 16 for 12 bits that are stored unshifted in 16."""
    return 65535 / details.get("white_level", 65535)


def amount_changed(before: np.ndarray, after: np.ndarray) -> float:
    """The root mean square of the change over every pixel, in levels of 255.

    An enlarged result is first averaged down to the original's pixels, and a coloured one compared by its luma.
    """
    channels, total = min(len(before), len(after)), 0.0
    whole_numbers = before.shape == after.shape and before.dtype == after.dtype and before.dtype.kind == "u"
    for rows in _strips(before):
        if whole_numbers:
            old, new = before[:, rows], after[:, rows]
            change = (np.maximum(old, new) - np.minimum(old, new)).astype(np.float32).ravel("K")
        else:
            old, new = to_floats(before[:, rows]), _on_grid(after, before.shape[1:], rows)
            change = (with_channels(old, channels) - with_channels(new, channels)).ravel()
        total += float(change @ change)
    white = np.iinfo(before.dtype).max if whole_numbers else 1
    return 255 / white * math.sqrt(total / (channels * before[0].size))


def _on_grid(pixels: np.ndarray, shape: tuple[int, ...], rows: slice) -> np.ndarray:
    """These rows of the picture, as floats, once it is averaged to `shape`."""
    if pixels.shape[1:] == shape:
        return to_floats(pixels[:, rows])
    top, bottom = (row * pixels.shape[1] / shape[0] for row in (rows.start, rows.stop))
    strip = to_floats(pixels[:, int(top) : math.ceil(bottom)])
    size, box = (shape[1], rows.stop - rows.start), (0, top % 1, pixels.shape[2], bottom - int(top))
    return np.array([Image.fromarray(plane).resize(size, Image.Resampling.BOX, box) for plane in strip])


def _size(pixels: np.ndarray) -> tuple[int, int]:
    return pixels.shape[2], pixels.shape[1]


def _factor(size: tuple[int, int], side: int) -> int:
    return math.ceil(max(size) / side)


def _full_factor(pixels: np.ndarray) -> int:
    return max(_factor(_size(pixels), _JPEG_SIDE), math.ceil(math.sqrt(pixels[0].size / MAX_FULL_PIXELS)))


def _strips(pixels: np.ndarray, multiple: int = 1) -> Iterator[slice]:
    channels, height, width = pixels.shape
    step = multiple * math.ceil(_STRIP_SAMPLES / (channels * width * multiple))
    return (slice(top, min(top + step, height)) for top in range(0, height, step))


def _gain(pixels: np.ndarray) -> int:
    """What brightens 10 or 12 bits that a scanner stored unshifted in 16. They would look black."""
    top = int(pixels.max()) if pixels.dtype == np.uint16 else 0
    return 1 if not 0 < top < 2**12 else 2**4 if top >= 2**10 else 2**6


def _reduced(pixels: np.ndarray, factor: int, gain: int) -> Image.Image:
    """In 8 bits, with each pixel the mean of `factor` by `factor`."""
    channels, height, width = pixels.shape
    picture = Image.new("L" if channels == 1 else "RGB", (math.ceil(width / factor), math.ceil(height / factor)))
    for rows in _strips(pixels, factor):
        strip = pixels[:, rows].transpose(1, 2, 0)
        if strip.dtype == np.uint16:
            strip = (strip // (256 // gain)).clip(max=255).astype(np.uint8)
        elif strip.dtype != np.uint8:
            strip = to_bytes(strip)
        part = Image.fromarray(strip[..., 0] if channels == 1 else strip)
        picture.paste(part.reduce(factor), (0, rows.start // factor))
    return picture


def _marks(observed: np.ndarray, factor: int) -> Image.Image:
    """In one bit: white where any of `factor` by `factor` pixels was masked, so that no speck is lost."""
    lines = []
    for rows in _strips(observed, factor):
        strip = np.logical_and.reduce(observed[:, rows])
        if factor > 1:
            strip = np.array([strip[top : top + factor].all(axis=0) for top in range(0, len(strip), factor)])
            strip = np.logical_and.reduceat(strip, np.arange(0, strip.shape[1], factor), axis=1)
        lines.append(np.packbits(~strip, axis=1).tobytes())
    width, height = (math.ceil(side / factor) for side in _size(observed))
    return Image.frombytes("1", (width, height), b"".join(lines))


def _frames(pages: list[Page], gain: int) -> list[Image.Image]:
    """The whole of each page, all at the reduced size of the last."""
    sizes = [_size(page.pixels) for page in pages]
    factors = [_factor(size, FRAME_SIDE) for size in sizes]
    frames = [_reduced(page.pixels, factor, gain) for page, factor in zip(pages, factors, strict=True)]
    if len(set(sizes)) > 1:
        # A last row or column may stand for fewer pixels than the others, so the box keeps the frames in register.
        frames = [
            frame.resize(frames[-1].size, Image.Resampling.BICUBIC, (0, 0, width / factor, height / factor))
            for frame, factor, (width, height) in zip(frames, factors, sizes, strict=True)
        ]
    return frames


def _in_one_colour_space(
    frames: list[Image.Image], profiles: list[bytes | None]
) -> tuple[list[Image.Image], bytes | None]:
    """With the profile that they share, if it is small, which is quickest. Otherwise in sRGB, with none."""
    if len(set(profiles)) == 1 and len(profiles[0] or b"") <= _SMALL_PROFILE_BYTES:
        return frames, profiles[0]
    transforms = (_to_srgb(profile, frame.mode) for profile, frame in zip(profiles, frames, strict=True))
    return [each.apply(frame) if each else frame for each, frame in zip(transforms, frames, strict=True)], None


@lru_cache(maxsize=8)
def _to_srgb(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Like a browser, it passes over a profile that is damaged or is for other channels."""
    if not profile:
        return None
    try:
        return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None


def _stacked(frames: list[Image.Image]) -> Image.Image:
    """One below the other. Each starts at a JPEG block, so what was equal in two of them stays equal."""
    width, height = frames[0].size
    pitch = _JPEG_BLOCK * math.ceil(height / _JPEG_BLOCK)
    sheet = Image.new("RGB" if any(each.mode == "RGB" for each in frames) else "L", (width, pitch * len(frames)))
    for index, frame in enumerate(frames):
        last_row = frame.crop((0, height - 1, width, height))
        sheet.paste(last_row.resize((width, _JPEG_BLOCK), Image.Resampling.NEAREST), (0, index * pitch + height))
        sheet.paste(frame, (0, index * pitch))
    return sheet


def _profile(page: Page) -> bytes | None:
    return page.metadata.icc or (page.metadata.cicp and cicp_profile(page.metadata.cicp, len(page.pixels)))


def _jpeg(picture: Image.Image, quality: int, **options: Any) -> bytes:
    return _encoded(picture, "JPEG", quality=quality, **options)


def _encoded(picture: Image.Image, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()
