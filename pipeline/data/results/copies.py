"""Finding the rows of an archive whose restored copy has been deleted or cut short."""

import json
from collections.abc import Container, Mapping
from typing import Any

import pyarrow as pa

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

    def lost_id(row: Mapping[str, Any]) -> str | None:
        names = [name for suffix in SUFFIXES.values() if (name := restored_stem(row["id"]) + suffix) in sizes]
        details = json.loads(row["details"])
        whole = (sizes[each] == details.get("bytes") or _is_whole(images / each, details["pages"]) for each in names)
        return None if any(whole) else row["id"]

    done = (row for row in store.rows(["id", "status", "details"]) if row["status"] == "ok" and row["id"] in ids)
    return [each for each in prefetched(images, lost_id, done) if each is not None]


def _is_whole(file: Location, pages: int) -> bool:
    """For a copy whose size has changed, or was not recorded. It is decoded only where its end does not tell."""
    try:
        with file.open() as stream:
            if not (size := stream.size()):
                return False
            ending = stream.read_at(min(8, size), max(0, size - 8))
            if ending.endswith(_ENDINGS) or _is_whole_tiff(stream, pages):
                return True
        return sum(1 for _ in decode_pages(read_image(file))) > 0
    except PermissionError:
        return True
    except BadRow as error:
        # Only a decoder's own error shows damage. A person may have saved the copy in a form that we do not read.
        return error.__cause__ is None


def _is_whole_tiff(stream: pa.NativeFile, pages: int) -> bool:
    import tifffile

    try:
        stream.seek(0)
        with tifffile.TiffFile(stream, name="copy", size=stream.size()) as tiff:
            last: Any = tiff.pages[pages - 1]
            return bool(max(map(sum, zip(last.dataoffsets, last.databytecounts, strict=True))) <= stream.size())
    except Exception:  # A file that is no TIFF, or a damaged one, makes tifffile raise nearly anything.
        return False
