"""An archive's report: a part of each picture at full size, before and after."""

from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np

from pipeline.data.images.codec import decode_pages, read_image
from pipeline.data.images.transforms import to_floats
from pipeline.data.results.store import RowStore
from pipeline.data.storage.location import Location
from pipeline.errors import BadRow
from pipeline.evaluation.findings import WORST, ResultStats, Row
from pipeline.evaluation.report.gallery import flagged_section, values_of
from pipeline.evaluation.report.render import Item, Section
from pipeline.evaluation.review.detail import detail
from pipeline.evaluation.review.previews import detail_path


def _pixels(content: bytes) -> np.ndarray:
    return next(decode_pages(content)).pixels


def _item(row: Row, original: Callable[[], bytes], output: Location, store: RowStore) -> Item:
    path = store.fetch(row["part"], row["id"], ["image"])["image"]["path"]
    if (stored := output / detail_path(row["id"])).exists():
        both = to_floats(_pixels(read_image(stored)))
    else:
        both = detail(_pixels(original()), _pixels(read_image(output / path)))
    old, new = np.split(both, 2, axis=1)
    return Item(row["id"], {"Before": old, "After": new}, values_of(row), path)


def archive_sections(
    store: RowStore, findings: ResultStats, originals: Mapping[str, Callable[[], bytes]], output: Location
) -> list[Section]:
    def items(rows: list[Row]) -> list[Item]:
        made = []
        # A file of an earlier run may have left the archive, or have changed.
        for row in (row for row in rows if row["id"] in originals):
            with suppress(BadRow, FileNotFoundError, PermissionError):
                made.append(_item(row, originals[row["id"]], output, store))
        return made

    flagged = findings.most_flagged[:WORST]
    first = items([row for row in findings.first if row not in flagged][: len(findings.first) - len(flagged) // 2])
    note = f"{len(first):,} of {findings.ok:,}, each a part at full size. Drag to compare. A name opens the whole file."
    return [flagged_section(findings, items(flagged), sliders=True), Section("Results", note, first, sliders=True)]
