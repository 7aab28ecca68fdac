"""The metadata in a TIFF's tags."""

from typing import Any

from PIL import ExifTags

from pipeline.data.images.exif import POINTERS, directory, of_tiff_page
from pipeline.data.images.iptc import from_photoshop
from pipeline.data.images.left_out import LeftOut
from pipeline.data.images.metadata import Metadata
from pipeline.data.images.tiff_pages import Picture

DESCRIPTIVE_TAGS = (
    *(11, 269, 270, 271, 272, 285, 297, 305, 306, 315, 316, 318, 319),
    *(18246, 18249, 33432, *range(40091, 40096)),
)
"""Processing software, document, description, make, model, page name and number, software, date, artist, host, white
point, primaries, two ratings, copyright, and Windows' title to subject: the same in EXIF."""
XMP_TAG, _IPTC, _PHOTOSHOP, _PROFILE = 700, 33723, 34377, 34675
_FIRST_PRIVATE = 32768
_KNOWN = {*DESCRIPTIVE_TAGS, *POINTERS, _IPTC, _PHOTOSHOP, _PROFILE, ExifTags.Base.ImageHistory}
_NAMED = {
    **dict.fromkeys((33550, 33922, 34264, 34735, 34736, 34737, 42112, 42113), LeftOut.GEOTIFF),
    **dict.fromkeys((50838, 50839), LeftOut.LAYOUT),
    37724: LeftOut.PHOTOSHOP,
    52545: LeftOut.CREDENTIALS,
}
_UNITS_AN_INCH = {2: 1.0, 3: 2.54}


def tiff_metadata(picture: Picture, content: bytes) -> Metadata:
    """What the picture's own directory does not say is taken from the thumbnail that leads it."""
    page, cover = picture.page, picture.cover
    fields = directory(content, page.offset)
    fields = fields if cover is page else directory(content, cover.offset) | fields
    described = page if ExifTags.Base.ImageDescription in page.tags else cover
    left_out = set(picture.left_out)
    # The description of these holds the layout of the file's pages.
    if described.is_shaped or described.is_imagej or described.is_ome:
        fields.pop(ExifTags.Base.ImageDescription, None)
        left_out |= set() if described.is_shaped else {LeftOut.LAYOUT}
    private = {tag.code for each in (page, cover) for tag in each.tags if tag.code >= _FIRST_PRIVATE} - _KNOWN
    left_out |= {_NAMED.get(code, LeftOut.RAW if cover.is_dng else LeftOut.PRIVATE) for code in private}
    if ExifTags.Base.TransferFunction in page.tags and not page.iccprofile:
        left_out.add(LeftOut.PROFILE)
    iptc, lost = from_photoshop(_bytes(picture, _PHOTOSHOP, content))
    xmp = _bytes(picture, XMP_TAG, content)
    return Metadata(
        page.iccprofile or (cover.iccprofile if cover.photometric == page.photometric else None),
        _dpi(page) or (_dpi(cover) if cover.is_dng else None),
        of_tiff_page(content, fields, DESCRIPTIVE_TAGS),
        (xmp,) if xmp else (),
        _bytes(picture, _IPTC, content) or iptc,
        left_out=frozenset(left_out | lost),
    )


def _bytes(picture: Picture, code: int, content: bytes) -> bytes:
    """As they lie in the file, whichever type the tag claims. Photoshop calls IPTC's bytes 32-bit numbers."""
    tag = picture.page.tags.get(code) or picture.cover.tags.get(code)
    return content[tag.valueoffset : tag.valueoffset + tag.valuebytecount] if tag else b""


def _dpi(page: Any) -> tuple[float, float] | None:
    unit = _UNITS_AN_INCH.get(page.tags.valueof("ResolutionUnit", 2))
    across, down = (page.tags.valueof(name, (0, 0)) for name in ("XResolution", "YResolution"))
    if not (unit and isinstance(across, tuple) and isinstance(down, tuple) and all((*across, *down))):
        return None
    return unit * across[0] / across[1], unit * down[0] / down[1]
