"""An archive's copies as they are on storage: whether they are whole, and whether they are what was written."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from pipeline.data.images.codec import decode_pages, read_image
from pipeline.data.results.manifest import IMAGES
from pipeline.data.results.names import Naming
from pipeline.data.results.store import RowStore
from pipeline.data.storage.compact import NumberByName, hashed
from pipeline.data.storage.listing import files_below
from pipeline.data.storage.location import Location, is_scratch
from pipeline.data.storage.prefetch import prefetched
from pipeline.errors import BadRow

_ENDINGS = (b"IEND\xae\x42\x60\x82", b"\xff\xd9")
"""The last bytes of a PNG and of a JPEG."""


def lineage(copy_sha256: str, original_sha256: str) -> int:
    """A copy is overwritten only while this stays the same. Otherwise it may be an edit, or the last intact picture."""
    return int.from_bytes(hashed(copy_sha256 + original_sha256, 8), signed=True)


def original_sha256(row: Mapping[str, Any], details: Mapping[str, Any]) -> str:
    """The first release recorded it only as the digest, which differs where there was a mask."""
    return details.get("original", {}).get("sha256", row["input_digest"])


def done_rows(store: RowStore) -> Iterator[tuple[Mapping[str, Any], Mapping[str, Any]]]:
    """Each row that succeeded, and its details."""
    rows = store.rows(["id", "status", "image.path", "input_digest", "details"])
    return ((row, json.loads(row["details"])) for row in rows if row["status"] == "ok")


def lineages(store: RowStore) -> NumberByName:
    return NumberByName(
        (row["id"], lineage(details["sha256"], original_sha256(row, details))) for row, details in done_rows(store)
    )


def lost_copies(store: RowStore, images: Location, naming: Naming, trust_unsized: bool) -> list[str]:
    """The ids that are stored as done, and have no whole copy. One that a person has edited is whole.

    The first release recorded no sizes. With `trust_unsized`, its copies are not opened.
    """

    def files() -> Iterator[tuple[str, int]]:
        for name, (size, _) in files_below(images, stamped=True):
            if is_scratch(name):
                (images / name).discard()
            elif size:
                yield name, size

    sizes = NumberByName(files())

    def differs(row: Mapping[str, Any], details: Mapping[str, Any]) -> bool:
        size = sizes.get(row["image"]["path"].removeprefix(f"{IMAGES}/"))
        return size is None or size != details.get("bytes", size if trust_unsized else None)

    def lost(pair: tuple[Mapping[str, Any], Mapping[str, Any]]) -> str | None:
        row, details = pair
        # A person may have saved it in another format.
        found = (images / name for name in naming.possible(row["id"]) if sizes.get(name))
        return None if any(_is_whole(file, details["pages"]) for file in found) else row["id"]

    return list(filter(None, prefetched(images, lost, (pair for pair in done_rows(store) if differs(*pair)))))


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
