"""An archive's masks, which are white where an image is damaged, or transparent where the damage was erased."""

from collections.abc import Iterator
from functools import partial, reduce
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.images.codec import decode_pages
from pipeline.data.images.page import CheckSize, Page, check_size
from pipeline.data.images.transforms import to_floats, white_of
from pipeline.errors import BadRow

_NO_MORE: Any = object()
_MOST_GREY = 0.25
_ON_PICTURE = "much of it is neither black nor white. Draw the marks on black, not on the picture"
_CELL, _MOST_WHITE, _MOST_WHITE_CELLS = 16, 0.85, 0.5
"""Scattered pixels may nearly all be missing. A mask that is white in whole areas as well was drawn the wrong way."""
_SAMPLE_SIDE, _SAME, _FLAT = 1024, 0.03, 0.98
"""A mask is compared with its picture on a grid, and is the same if it differs no more than JPEG would make it."""


class _Mask(NamedTuple):
    unmarked: np.ndarray
    """Where it is not white."""
    opaque: np.ndarray | None
    """None if it is so all over."""
    sample: np.ndarray
    fault: str | None
    """Why its white cannot be taken for the damage."""


def with_masks(
    content: bytes, mask: bytes | None, check: CheckSize = check_size, edited: bool = False
) -> Iterator[tuple[Page, np.ndarray | None]]:
    """Each page, and where it is undamaged. A mask of one page serves them all.

    A mask that was `edited` from a found one keeps that one's meaning: it has a page for each of the file's, and what
    an eraser removed from it is no damage.
    """
    masks = _masks(mask, check, edited) if mask is not None else iter([None])
    try:
        ahead = list(islice(masks, 2))
    except BadRow:
        # A mask has its picture's size, so a picture that is too large fails here first, and must be named itself.
        next(decode_pages(content, check), None)
        raise
    shared, observed = len(ahead) == 1 and not edited, None
    for number, page in enumerate(decode_pages(content, check), start=1):
        if number == 1 or not shared:
            if (own := ahead.pop(0) if ahead else next(masks, _NO_MORE)) is _NO_MORE:
                remedy = "Save it as a TIFF with all its pages" if edited else "Give it one page, or one for each"
                raise BadRow(f"its mask has no page {number}. {remedy}")
            observed = None if own is None else _undamaged(own, page, edited)
            del own
        if observed is not None:
            _check_size(observed, page)
        yield page, None if observed is None or observed.all() else observed
    if edited and [*ahead, *islice(masks, 1)]:
        raise BadRow("its mask has more pages than the image. Flatten its layers, and save it again")


def _masks(content: bytes, check: CheckSize, edited: bool) -> Iterator[_Mask]:
    try:
        yield from map(partial(_mask, edited=edited), decode_pages(content, check))
    except BadRow as error:
        raise BadRow(f"its mask cannot be used: {error}") from error


def _check_size(mask: np.ndarray, page: Page) -> None:
    if mask.shape != page.pixels.shape[1:]:
        sizes = ("×".join(f"{side:,}" for side in shape[::-1]) for shape in (mask.shape, page.pixels.shape[1:]))
        raise BadRow("its mask is {}, but the image is {} when upright. Give them one size".format(*sizes))


def _on_grid(values: np.ndarray) -> np.ndarray:
    down, across = (1 + side // _SAMPLE_SIDE for side in values.shape[-2:])
    return values[..., ::down, ::across]


def _sample(page: Page) -> np.ndarray:
    return to_floats(reduce(np.maximum, _on_grid(page.pixels)))


def _mask(page: Page, edited: bool) -> _Mask:
    white, opaque, fault = to_floats(reduce(np.maximum, page.pixels)), None, None
    if page.extra is not None and page.kinds[0]:
        white *= to_floats(page.extra[0])
        opaque = page.extra[0] >= white_of(page.extra) / 2
    unmarked = white < 0.5
    layered = page.extra is not None and np.ptp(page.extra[0])
    if unmarked.all() and (white.any() and not layered if edited else white.any() or layered):
        fault = "its marks are dark, and only white marks damage. Make them 255 in 8 bits"
    elif np.mean((white > 0.2) & (white < 0.8)) > _MOST_GREY:
        fault = _ON_PICTURE
    return _Mask(unmarked, None if opaque is None or opaque.all() else opaque, _sample(page), fault)


def _undamaged(mask: _Mask, page: Page, edited: bool) -> np.ndarray:
    _check_size(mask.unmarked, page)
    picture = _sample(page)
    if mask.opaque is not None and not edited and _is_erased(mask.sample, _on_grid(mask.opaque), picture):
        undamaged, fault = mask.opaque, None
        inverted = "it is transparent nearly all over, and that marks the damage. Erase only the damage"
    else:
        undamaged, fault = mask.unmarked, mask.fault
        inverted = "it is white nearly all over, and white marks the damage. Invert it"
        # On a dark picture, every highlight would be taken for a mark.
        ground = _on_grid(undamaged if mask.opaque is None else undamaged & mask.opaque) & (picture > 2 * _SAME)
        if ground.mean() > 1 - _FLAT and np.ptp(mask.sample[ground]) > _SAME and _shows(mask.sample, picture, ground):
            fault = _ON_PICTURE
    if not fault and _is_nearly_all(~undamaged):
        fault = inverted
    if fault:
        raise BadRow(f"its mask cannot be used: {fault}")
    return undamaged


def _is_nearly_all(marked: np.ndarray) -> bool:
    if marked.mean() <= _MOST_WHITE:
        return False
    for axis, side in enumerate(marked.shape):
        marked = np.logical_and.reduceat(marked, range(0, side, _CELL), axis)
    return bool(marked.mean() > _MOST_WHITE_CELLS)


def _shows(mask: np.ndarray, picture: np.ndarray, where: np.ndarray) -> bool:
    return bool(np.abs(mask[where] - picture[where]).mean() < _SAME)


def _is_erased(mask: np.ndarray, opaque: np.ndarray, picture: np.ndarray) -> bool:
    """Whether the transparent part is the damage, rather than the empty ground of a layer of marks."""
    if not opaque.any():
        return False
    if np.mean(mask[opaque] > 1 - _SAME) > _FLAT:
        # White marks on an empty layer, unless they would cover nearly everything.
        return _is_nearly_all(opaque)
    if opaque.mean() <= 0.5:
        return bool(opaque.mean() > 1 - _MOST_WHITE) and _shows(mask, picture, opaque)
    # A drawing may have a transparent margin. It is the picture only if it is what the picture shows.
    marks = opaque & (mask >= 0.5)
    if marks.any() and _is_drawing(mask[opaque]):
        return _shows(mask, picture, opaque) and _shows(mask, picture, marks)
    return True


def _is_drawing(values: np.ndarray) -> bool:
    """Whether they are white on one dark level. The dark of a photograph has grain."""
    dark = values[values < 0.2]
    ground = np.median(dark) if dark.size else 0
    two_tones = np.mean((values > 1 - _SAME) | (np.abs(values - ground) < _SAME)) > 1 - _MOST_GREY
    return bool(two_tones and 2 * np.sum(dark == ground) >= dark.size)
