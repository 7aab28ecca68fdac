"""Finding the rows of an archive whose restored copy has been deleted or cut short."""

import json
from collections.abc import Container, Mapping
from typing import Any

from pipeline.data.datasets.image_folder import restored_stem
from pipeline.data.images.codec import decode_pages, read_image
from pipeline.data.images.writer import SUFFIXES
from pipeline.data.results.store import RowStore
from pipeline.data.storage.location import Location, file_sizes
from pipeline.data.storage.prefetch import prefetched
from pipeline.errors import BadRow

_ENDINGS = (b"IEND\xae\x42\x60\x82", b"\xff\xd9")
"""The last bytes of a PNG and of a JPEG."""


def lost_copies(store: RowStore, images: Location, ids: Container[str]) -> list[str]:
    """Those of `ids` that are stored as done, and have no whole copy. A copy that a person has edited is whole."""
    sizes = file_sizes(images)

    def is_lost(row: Mapping[str, Any]) -> bool:
        names = [name for suffix in SUFFIXES.values() if (name := restored_stem(row["id"]) + suffix) in sizes]
        written = json.loads(row["details"]).get("bytes")
        return not any(sizes[name] == written or _is_whole(images / name, sizes[name]) for name in names)

    def lost_id(row: Mapping[str, Any]) -> str | None:
        return row["id"] if is_lost(row) else None

    done = (row for row in store.rows(["id", "status", "details"]) if row["status"] == "ok" and row["id"] in ids)
    return [each for each in prefetched(images, lost_id, done) if each is not None]


def _is_whole(file: Location, size: int) -> bool:
    """For a copy whose size has changed, or was not recorded. It is decoded only where its end does not tell."""
    try:
        with file.open() as stream:
            if stream.read_at(min(size, 8), max(0, size - 8)).endswith(_ENDINGS):
                return True
        return sum(1 for _ in decode_pages(read_image(file))) > 0
    except PermissionError:
        return True
    except BadRow:
        return False
