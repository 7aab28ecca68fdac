"""Finding the rows of an archive whose restored copy has been deleted, cut short or edited."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.data.images.codec import decode_pages, read_image
from pipeline.data.results.manifest import IMAGES
from pipeline.data.results.names import Naming
from pipeline.data.results.store import RowStore
from pipeline.data.storage.compact import NumberByName
from pipeline.data.storage.location import Location, files_below
from pipeline.data.storage.prefetch import prefetched
from pipeline.errors import BadRow

_ENDINGS = (b"IEND\xae\x42\x60\x82", b"\xff\xd9")
"""The last bytes of a PNG and of a JPEG."""


class Copies(NamedTuple):
    lost: list[str]
    """The ids that are stored as done, and have no whole copy."""
    edited: set[str]
    """Those whose copy is whole, and not of the size that was written. A person has edited it."""


def check_copies(store: RowStore, images: Location, naming: Naming, wanted: Callable[[str], bool]) -> Copies:
    """By their sizes, for the ids that are `wanted`."""
    sizes = NumberByName((name, size) for name, (size, _) in files_below(images, stamped=True) if size)

    def differs(row: Mapping[str, Any]) -> bool:
        size = sizes.get(row["image"]["path"].removeprefix(f"{IMAGES}/"))
        return size is None or size != json.loads(row["details"]).get("bytes")

    def is_lost(row: Mapping[str, Any]) -> tuple[Mapping[str, Any], bool]:
        # A person may have saved it in another format.
        files = (images / name for name in naming.possible(row["id"]) if sizes.get(name))
        return row, not any(_is_whole(file, json.loads(row["details"])["pages"]) for file in files)

    done = (row for row in store.rows(["id", "status", "details", "image.path"]) if row["status"] == "ok")
    copies = Copies([], set())
    for row, lost in prefetched(images, is_lost, (row for row in done if differs(row) and wanted(row["id"]))):
        if lost:
            copies.lost.append(row["id"])
        elif "bytes" in json.loads(row["details"]):
            copies.edited.add(row["id"])
    return copies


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
            last: Any = tiff.pages[-1]
            end = max(map(sum, zip(last.dataoffsets, last.databytecounts, strict=True)))
            return len(tiff.pages) >= pages and bool(end <= stream.size())
    except Exception:  # A file that is no TIFF, or a damaged one, makes tifffile raise nearly anything.
        return False
