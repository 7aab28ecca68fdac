"""One page or frame of an image file, with all that a restored copy of it keeps."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from pipeline.data.images.left_out import LeftOut
from pipeline.data.images.metadata import Metadata
from pipeline.data.images.transforms import resized, to_floats, white_of
from pipeline.errors import BadRow

MAX_PIXELS = 500_000_000
MAX_FLOAT_PIXELS = 150_000_000
"""The limit where a picture is held as floats, as in training. `restore` holds it in its own depth."""
MAX_PAGES, MAX_FILE_PIXELS = 10_000, 1_000_000_000
ALPHA = 2
"""Among TIFF's kinds of extra sample. 1 is alpha that the colours were multiplied by, and 0 anything else."""


@dataclass(frozen=True)
class Page:
    pixels: np.ndarray
    """(C, H, W), with one channel or three: uint8 or uint16 over their whole range, or float32 on [0, 1]."""
    bits: int = 8
    """8 or 16 for whole numbers, and 32 for floats."""
    extra: np.ndarray | None = None
    """Further channels, like `pixels`."""
    kinds: tuple[int, ...] = ()
    """What each of those is."""
    metadata: Metadata = field(default_factory=Metadata)
    infrared: np.ndarray | None = None
    """(1, H, W), like `pixels`: a film scanner's infrared page, in which dust and scratches are dark."""
    jpeg_steps: np.ndarray | None = None
    """(2, 8, 8): the quantisation tables of the JPEG that it was read from, for brightness and for colour."""
    pages_in_file: int = 1

    @classmethod
    def upright(
        cls,
        pixels: np.ndarray,
        orientation: Any,
        bits: int = 8,
        extra: np.ndarray | None = None,
        kinds: tuple[int, ...] = (),
        metadata: Metadata | None = None,
        infrared: np.ndarray | None = None,
    ) -> Self:
        """From arrays (H, W, C) as they are stored."""
        extra, infrared = (None if each is None else _upright(each, orientation) for each in (extra, infrared))
        metadata = (metadata or Metadata()).upright(orientation)
        return cls(_upright(pixels, orientation), bits, extra, kinds, metadata, infrared)

    def infrared_plane(self) -> np.ndarray | None:
        """(H, W): the infrared page, or the fourth channel of an RGBI scan, which is an extra one that is not alpha."""
        if self.infrared is not None:
            return self.infrared[0]
        return self.extra[0] if self.extra is not None and self.kinds[:1] == (0,) else None

    def showing(self, pixels: np.ndarray) -> Self:
        """This page with new pixels. Its resolution is scaled, so that its printed size stays the same."""
        (channels, height, width), (_, new_height, new_width) = self.pixels.shape, pixels.shape
        page = replace(self, pixels=pixels)
        if len(pixels) != channels and page.metadata.icc:
            page = replace(page, metadata=replace(page.metadata, icc=None).lacking(LeftOut.PROFILE))
        if (new_height, new_width) == (height, width):
            return page
        extra, infrared = (_resized(each, new_height, new_width) for each in (self.extra, self.infrared))
        return replace(page, extra=extra, infrared=infrared, metadata=page.metadata.enlarged(new_width / width))

    def samples(self, bits: int) -> np.ndarray:
        """(H, W, C) or (H, W), with the extra channels. They are converted one at a time, to spare memory."""
        dtype = {8: np.uint8, 16: np.uint16, 32: np.float32}[bits]
        if self.extra is None and self.pixels.dtype == dtype and bits < 32:
            samples = np.ascontiguousarray(self.pixels.transpose(1, 2, 0))
        else:
            planes = [*self.pixels, *(() if self.extra is None else self.extra)]
            samples = np.empty((*planes[0].shape, len(planes)), dtype)
            for index, plane in enumerate(planes):
                if plane.dtype != dtype or bits == 32:
                    plane = to_floats(plane).clip(0, 1)
                    plane = plane if bits == 32 else np.rint(plane * (2**bits - 1))
                samples[..., index] = plane
        return samples[..., 0] if samples.shape[2] == 1 else samples


def _resized(planes: np.ndarray | None, height: int, width: int) -> np.ndarray | None:
    if planes is None:
        return None
    white, floats = white_of(planes), resized(to_floats(planes), height, width)
    return floats if white == 1 else np.rint(floats * white).astype(planes.dtype)


def _upright(samples: np.ndarray, orientation: Any) -> np.ndarray:
    """Channels first, with an EXIF orientation undone. Viewers take any other value for 1."""
    if orientation in (5, 6, 7, 8):
        samples = samples.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        samples = samples[:, ::-1]
    if orientation in (3, 4, 7, 8):
        samples = samples[::-1]
    return np.require(samples, requirements=["C", "W"]).transpose(2, 0, 1)


CheckSize = Callable[[int, int], object]
"""Given a page's height and width from its header, it raises `BadRow` if the page is not to be decoded."""


def check_size(height: int, width: int, limit: int = MAX_PIXELS) -> None:
    if not height or not width:
        raise BadRow("the image has no pixels")
    if height * width > limit:
        raise BadRow(f"the image is {width:,}×{height:,}, past the limit of {limit:,} pixels. Cut it into parts")


def check_pages(pages: int, pixels: int) -> None:
    if pages > MAX_PAGES:
        raise BadRow(f"the file has more than the limit of {MAX_PAGES:,} pages. Split it")
    if pixels > MAX_FILE_PIXELS:
        raise BadRow(f"its {pages:,} pages have {pixels:,} pixels, past the limit of {MAX_FILE_PIXELS:,}. Split it")
