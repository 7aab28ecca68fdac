"""Matching an output's rows with the files that are there. Both are sorted on disk, so neither is held whole."""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from pipeline.data.datasets.image_folder import ImageFile
from pipeline.data.results.copies import done_rows, original_sha256
from pipeline.data.results.manifest import IMAGES
from pipeline.data.results.std_map import spread_files
from pipeline.data.results.store import RowStore
from pipeline.data.storage.compact import sorted_on_disk
from pipeline.data.storage.listing import files_below, is_hidden
from pipeline.data.storage.location import Location
from pipeline.errors import Refused
from pipeline.inference.tasks.checksums import Check

What = Literal["copy", "original"]


class Finding(NamedTuple):
    what: What
    problem: str
    path: str
    owner: str | None = None
    """The id of its row, if it has one."""


class _Recorded(NamedTuple):
    path: str
    sha256: str | None
    owner: str


UNCHECKED = "unchecked"
"""The first release recorded no checksum of a spread map, nor of an original apart from its mask."""


def _done(store: RowStore) -> Iterator[tuple[Mapping[str, Any], Mapping[str, Any]]]:
    for row, details in done_rows(store):
        if "pages" not in details:
            raise Refused(f"output {store.folder.parent} holds results of measurements. verify is for an archive's.")
        yield row, details


def pair_copies(store: RowStore, output: Location) -> Iterator[Check | Finding]:
    def recorded() -> Iterator[_Recorded]:
        for row, details in _done(store):
            yield _Recorded(row["image"]["path"], details["sha256"], row["id"])
            for path, sha256 in spread_files(details.get("spread", {})):
                yield _Recorded(path, sha256, row["id"])

    files = files_below(output / IMAGES, stamped=True)
    present = (ImageFile(f"{IMAGES}/{name}", size=size) for name, (size, _) in files)
    # A file browser's own files are no part of a delivery.
    return (
        each
        for each in _paired("copy", recorded(), present)
        if isinstance(each, Check) or each.owner or not is_hidden(each.path)
    )


def pair_originals(store: RowStore, scans: Iterable[ImageFile], with_masks: bool) -> Iterator[Check | Finding]:
    def recorded() -> Iterator[_Recorded]:
        for row, details in _done(store):
            unknown = "original" not in details and with_masks and '"mask"' in json.dumps(details["operator"])
            yield _Recorded(row["id"], None if unknown else original_sha256(row, details), row["id"])

    return _paired("original", recorded(), scans)


def _paired(what: What, recorded: Iterable[_Recorded], present: Iterable[ImageFile]) -> Iterator[Check | Finding]:
    both = chain(((each.path, each) for each in recorded), ((each.id, each) for each in present))
    for path, group in groupby(sorted_on_disk(both, key=itemgetter(0)), itemgetter(0)):
        found: dict[type, Any] = {type(each): each for _, each in group}
        record, file = found.get(_Recorded), found.get(ImageFile)
        if record is None:
            yield Finding(what, "unaccounted for", path)
        elif file is None or record.sha256 is None:
            yield Finding(what, "missing" if file is None else UNCHECKED, path, record.owner)
        else:
            yield Check(what, file, record.sha256, record.owner)
