"""An archive's report: a part of each picture at full size, before and after."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from math import ceil

import numpy as np

from pipeline.data.images.codec import decode_pages, read_image
from pipeline.data.images.transforms import resized, to_floats, with_channels
from pipeline.data.results.store import RowStore
from pipeline.data.storage.location import Location
from pipeline.errors import BadRow
from pipeline.evaluation.findings import WORST, ResultStats, Row
from pipeline.evaluation.report.gallery import flagged_section, values_of
from pipeline.evaluation.report.render import Item, Section

HEIGHT, WIDTH = 384, 512
_MOST_PLACES = 12
"""Along each side, so many places are compared at most."""


def telling_part(before: np.ndarray, after: np.ndarray) -> tuple[slice, slice]:
    """Where there is most detail, and most has changed. The pictures are in their own depth."""

    def starts(side: int, wanted: int) -> list[int]:
        count = min(_MOST_PLACES, 2 * side // wanted + 1)
        return sorted({round(each) for each in np.linspace(0, max(0, side - wanted), count)})

    def interest(part: tuple[slice, slice]) -> float:
        old, new = (image[:, ::2, ::2] for image in _pair(before, after, part))
        return float(np.sqrt(np.square(old - new).mean()) * np.abs(np.diff(new)).sum())

    down, across = starts(after.shape[1], HEIGHT), starts(after.shape[2], WIDTH)
    return max(((slice(top, top + HEIGHT), slice(left, left + WIDTH)) for top in down for left in across), key=interest)


def _pair(before: np.ndarray, after: np.ndarray, part: tuple[slice, slice]) -> tuple[np.ndarray, np.ndarray]:
    """A part of the result, and the same part of the original at that size, as floats."""
    new, scale = to_floats(after[:, *part]), before.shape[1] / after.shape[1]
    (top, left), (height, width) = (each.start * scale for each in part), new.shape[1:]
    old = to_floats(before[:, int(top) : ceil(top + height * scale), int(left) : ceil(left + width * scale)])
    if old.shape[1:] != (height, width) or scale != 1:
        right, bottom = min(old.shape[2], left % 1 + width * scale), min(old.shape[1], top % 1 + height * scale)
        old = resized(old, height, width, (left % 1, top % 1, right, bottom))
    return with_channels(old, len(new)), new


def _item(row: Row, original: bytes, output: Location, store: RowStore) -> Item:
    path = store.fetch(row["part"], row["id"], ["image"])["image"]["path"]
    before, after = (next(decode_pages(content)).pixels for content in (original, read_image(output / path)))
    old, new = _pair(before, after, telling_part(before, after))
    return Item(row["id"], {"Before": old, "After": new}, values_of(row), path)


def archive_sections(
    store: RowStore, findings: ResultStats, originals: Mapping[str, Callable[[], bytes]], output: Location
) -> list[Section]:
    def items(rows: list[Row]) -> list[Item]:
        made = []
        # A file of an earlier run may have left the archive, or have changed.
        for row in (row for row in rows if row["id"] in originals):
            with suppress(BadRow, FileNotFoundError, PermissionError):
                made.append(_item(row, originals[row["id"]](), output, store))
        return made

    flagged = findings.most_flagged[:WORST]
    first = items([row for row in findings.first if row not in flagged][: len(findings.first) - len(flagged) // 2])
    note = f"{len(first):,} of {findings.ok:,}, each a part at full size. Drag to compare. A name opens the whole file."
    return [flagged_section(findings, items(flagged), sliders=True), Section("Results", note, first, sliders=True)]
