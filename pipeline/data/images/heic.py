"""Reading HEIC, with libheif."""

from collections.abc import Generator
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.data.images.colour import in_own_depth
from pipeline.data.images.exif import orientation_of, resolution
from pipeline.data.images.left_out import LeftOut
from pipeline.data.images.metadata import EXIF_PREFIX, Metadata
from pipeline.data.images.page import ALPHA, CheckSize, Page, check_pages
from pipeline.data.images.profiles import colour_space
from pipeline.errors import BadRow

_OTHER_PARTS = {
    "depth_images": LeftOut.MAP,
    "aux": LeftOut.MAP,
    "thumbnails": LeftOut.PREVIEW,
    "content_light_level": LeftOut.MASTERING,
    "mastering_display_colour_volume": LeftOut.MASTERING,
}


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
        samples = np.atleast_3d(image)
        # libheif has turned the picture, and has moved 10 or 12 bits to the top of 16.
        white = 255 if samples.dtype == np.uint8 else 2**16 - 2 ** (16 - image.info["bit_depth"])
        colours = 3 if samples.shape[2] >= 3 else 1
        alpha = in_own_depth(samples[..., colours:], white) if image.has_alpha else None
        kinds = (1 if image.premultiplied_alpha else ALPHA,) if image.has_alpha else ()
        page = Page.upright(in_own_depth(samples[..., :colours], white), None, 8 * samples.itemsize, alpha, kinds)
        yield replace(page, metadata=_metadata(image.info), pages_in_file=len(images))


def _metadata(info: dict[str, Any]) -> Metadata:
    exif, icc = (info.get("exif") or b"").removeprefix(EXIF_PREFIX), info.get("icc_profile") or None
    nclx = None if icc else info.get("nclx_profile")
    return Metadata(
        icc,
        resolution(exif),
        exif or None,
        (info["xmp"],) if info.get("xmp") else (),
        next((each["data"] for each in info.get("metadata", ()) if each["type"] == "iptc"), b""),
        colour_space(nclx["color_primaries"], nclx["transfer_characteristics"]) if nclx else None,
        left_out=frozenset(name for key, name in _OTHER_PARTS.items() if info.get(key)),
    ).upright(orientation_of(exif))
