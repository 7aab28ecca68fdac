"""An archive's masks, which are white where an image is damaged."""

from collections.abc import Iterator
from functools import reduce
from itertools import chain, repeat
from typing import Any

import numpy as np

from pipeline.data.images.codec import decode_pages
from pipeline.data.images.page import CheckSize, Page, check_size
from pipeline.data.images.transforms import to_floats
from pipeline.errors import BadRow

_NO_MORE: Any = object()
_MOST_GREY = 0.25
_CELL, _MOST_WHITE, _MOST_WHITE_CELLS = 16, 0.85, 0.5
"""Scattered pixels may nearly all be missing. A mask that is white in whole areas as well was drawn the wrong way."""


def with_masks(
    content: bytes, mask: bytes | None, check: CheckSize = check_size
) -> Iterator[tuple[Page, np.ndarray | None]]:
    """Each page, and where it is undamaged. A mask of one page serves them all."""
    masks = _masks(mask, check) if mask is not None else iter([None])
    first, second = next(masks), next(masks, _NO_MORE)
    each = repeat(first) if second is _NO_MORE else chain([first, second], masks)
    for number, page in enumerate(decode_pages(content, check), start=1):
        observed = next(each, _NO_MORE)
        if observed is _NO_MORE:
            raise BadRow(f"its mask has no page {number}. Give it one page, or one for each")
        if observed is not None and observed.shape != page.pixels.shape[1:]:
            sizes = ("×".join(f"{side:,}" for side in shape[::-1]) for shape in (observed.shape, page.pixels.shape[1:]))
            raise BadRow("its mask is {}, but the image is {} when upright. Give them one size".format(*sizes))
        yield page, None if observed is None or observed.all() else observed


def _masks(content: bytes, check: CheckSize) -> Iterator[np.ndarray]:
    try:
        yield from map(_undamaged, decode_pages(content, check))
    except BadRow as error:
        raise BadRow(f"its mask cannot be used: {error}") from error


def _undamaged(page: Page) -> np.ndarray:
    white = to_floats(reduce(np.maximum, page.pixels))
    if page.extra is not None and page.kinds[0]:
        white *= to_floats(page.extra[0])
    cells = undamaged = white < 0.5
    if undamaged.all() and (white.any() or (page.extra is not None and np.ptp(page.extra[0]))):
        raise BadRow("its marks are dark, and only white marks damage. Make them 255 in 8 bits")
    if np.mean((white > 0.2) & (white < 0.8)) > _MOST_GREY:
        raise BadRow("much of it is neither black nor white. Draw the marks on black, not on the picture")
    for axis, side in enumerate(white.shape):
        cells = np.logical_or.reduceat(cells, range(0, side, _CELL), axis)
    if 1 - undamaged.mean() > _MOST_WHITE and 1 - cells.mean() > _MOST_WHITE_CELLS:
        raise BadRow("it is white nearly all over, and white marks the damage. Invert it")
    return undamaged
