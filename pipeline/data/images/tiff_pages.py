"""Which of a TIFF's directories are pictures, and which are their thumbnails, masks and infrared scans."""

import struct
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from pipeline.data.images.dng import LINEAR_RAW, MOSAIC, raw_file
from pipeline.data.images.left_out import LeftOut
from pipeline.data.images.page import MAX_PAGES, check_pages
from pipeline.errors import BadRow

_RAW_COMPRESSIONS = (32767, 32769, 32770, 32772, 34713, 65000, 65535)
"""Those of Sony, Epson, Samsung, Nikon, Kodak and Pentax."""
_TRANSPARENCY = 4


@dataclass
class Picture:
    page: Any
    cover: Any
    """The thumbnail that leads it, which may hold its metadata. Without one, its own page."""
    mask: Any = None
    infrared: Any = None
    left_out: set[LeftOut] = field(default_factory=set)

    @property
    def parts(self) -> list[Any]:
        return [page for page in (self.page, self.mask, self.infrared) if page is not None]


def open_tiff(stream: Any, size: int) -> Any:
    import tifffile

    return tifffile.TiffFile(stream, name="image", size=size, is_lsm=False, is_ndpi=False, is_scanimage=False)


def first_picture(file: Any) -> Picture:
    """Without a look at the other pages, if the first is a picture."""
    if not file.pages:
        raise ValueError("it has no first page")
    first = file.pages.first
    if _is_thumbnail(first) or first.is_mask or first.is_dng or any(map(_is_raw, [first, *_subifds(first)])):
        return pictures(file)[0]
    return Picture(first, first)


def pictures(file: Any) -> list[Picture]:
    if not file.pages:
        raise ValueError("it has no first page")
    directories = _directories(file)
    if any(_is_raw(page) for page, _ in directories):
        raise raw_file()
    found: list[Picture] = []
    others: list[tuple[int, Any]] = []
    for page, parent in directories:
        # The SubIFDs of a picture are the levels of its pyramid, even where they do not say so.
        if page is parent:
            cover = _is_thumbnail(page)
        if page.is_reduced or page.is_mask or (cover if page is parent else not cover):
            others.append((max(0, len(found) - 1), page))
        else:
            found.append(Picture(page, parent if found else directories[0][0]))
    if not found:
        largest = max((page for _, page in others), key=lambda page: (not page.is_mask, _size(page)))
        equals = [page for _, page in others if (page.is_mask, _size(page)) == (largest.is_mask, _size(largest))]
        found = [Picture(page, directories[0][0] if page is largest else page) for page in equals]
        taken = set(map(id, equals))
        others = [each for each in others if id(each[1]) not in taken]
    for index, page in others:
        _attach(found[index], page)
    if file.pages.first.is_dng and found[0].page.photometric != LINEAR_RAW:
        raise raw_file()
    if any(each.page.imagedepth > 1 for each in found) or (file.imagej_metadata or {}).get("images", 0) > len(found):
        raise BadRow("a TIFF that holds a volume in one page is not supported. Save each slice as a page")
    return found


def _is_thumbnail(page: Any) -> bool:
    """It says so, or has a SubIFD that is wider and higher."""
    larger = (each.imagelength > page.imagelength and each.imagewidth > page.imagewidth for each in _subifds(page))
    return page.is_reduced or any(larger)


def _attach(picture: Picture, page: Any) -> None:
    """A mask proper has one bit a pixel. SilverFast marks its infrared scan as a mask too, but stores it as grey."""
    fits = page.is_mask and _size(page) == _size(picture.page) and page.samplesperpixel == 1
    transparency = page.photometric == _TRANSPARENCY
    if fits and transparency and picture.mask is None and not picture.page.extrasamples:
        picture.mask = page
    elif fits and not transparency and picture.infrared is None:
        picture.infrared = page
    else:
        smaller = page.is_reduced or (not page.is_mask and _size(page) < _size(picture.page))
        picture.left_out.add(LeftOut.PREVIEW if smaller else LeftOut.IMAGES)


def _size(page: Any) -> tuple[int, int]:
    return page.imagelength, page.imagewidth


def _is_raw(page: Any) -> bool:
    return page.photometric == MOSAIC or page.compression in _RAW_COMPRESSIONS


def _directories(file: Any) -> list[tuple[Any, Any]]:
    """Each page and then its SubIFDs, with the page that they belong to."""
    pages = list(islice(file.pages, MAX_PAGES + 1))
    check_pages(len(pages) + sum(len(page.subifds or ()) for page in pages), 0)
    last, layout, handle = pages[-1], file.tiff, file.filehandle
    handle.seek(last.offset)
    (count,) = struct.unpack(layout.tagnoformat, handle.read(layout.tagnosize))
    handle.seek(last.offset + layout.tagnosize + count * layout.tagsize)
    # tifffile stops quietly at a page that it cannot reach.
    if struct.unpack(layout.offsetformat, handle.read(layout.offsetsize))[0]:
        raise ValueError(f"what follows page {len(pages)} is missing")
    if any(page.is_reduced and page.subifds and max(page.subifds) >= handle.size for page in pages):
        raise ValueError("the picture behind its thumbnail is missing")
    return [(each, page) for page in pages for each in (page, *_subifds(page))]


def _subifds(page: Any) -> list[Any]:
    """A picture is sound without its own, whose offsets many programs copy unchanged into a new file."""
    try:
        return list(islice(page.pages or (), MAX_PAGES)) if page.subifds else []
    except Exception:  # tifffile raises nearly anything where no directory is.
        if page.is_reduced:
            raise
        return []
