"""The three lists of all an archive's copies: files.csv, SHA256SUMS, and the index of review.html."""

import csv
import io
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple

from pipeline.data.datasets.spreadsheet import as_text
from pipeline.data.results.manifest import CHECKSUMS, FILES, REVIEW
from pipeline.data.results.std_map import spread_files
from pipeline.data.results.store import RowStore
from pipeline.data.storage.compact import NumberByName, hashed, sorted_on_disk
from pipeline.data.storage.location import Location
from pipeline.evaluation.account import account, noise_levels, repaired_kinds
from pipeline.evaluation.review.sheet import Entry, write_sheet
from pipeline.version import __version__
from pipeline.workflows.common.output_dir import Output
from pipeline.workflows.restore.config import RestoreConfig

INVENTORY = "inventory"
"""Under this key, an output notes which rows its lists tell of."""
ORIGINAL_MISSING = "original_missing"
COLUMNS = (
    *("path", "status", "copy", "width", "height", "pages", "changed", "noise", "repairs", "flags"),
    *("overrides", "left_out", "error", "bytes", "sha256", "original_sha256", "account"),
)
_BROWSERS_OPEN = (".png", ".jpg", ".jpeg", ".gif", ".bmp")


class _Listed(NamedTuple):
    entry: Entry
    size: int | None
    original_sha256: str | None
    spread: Mapping[str, Any]


class Circumstances(NamedTuple):
    """What the lists say besides what the rows do."""

    root: Location
    damaged: Mapping[str, str]
    kernels: Mapping[str, str]
    """The file that a correction named, by its digest."""
    absent: int
    present: NumberByName | None
    """How many originals have left the input, and if any have, the ids of those in it."""


def write_inventory(config: RestoreConfig, output: Output, store: RowStore, facts: Circumstances) -> None:
    """Unless they tell of these very rows already."""
    folder, root = output.folder, facts.root
    originals = None if root.scheme or folder.scheme else os.path.relpath(root.real().path, folder.real().path)
    state = hashed(
        [store.fingerprint(), str(root), originals, sorted(facts.damaged.items()), facts.absent, __version__], 16
    ).hex()
    if output.noted(INVENTORY) == state and all((folder / name).exists() for name in (FILES, CHECKSUMS, REVIEW)):
        return
    rows = store.rows(["id", "status", "error", "image.path", "details"])
    listed = sorted_on_disk((_listed(row, facts) for row in rows), key=lambda each: each.entry.id)
    command = config.model_copy(update={"overrides": "overrides.csv", "limit": None}).command()
    with tempfile.TemporaryFile() as table, tempfile.TemporaryFile() as checksums:
        write_sheet(folder, _written(listed, table, checksums), originals, command)
        for name, file in ((FILES, table), (CHECKSUMS, checksums)):
            file.seek(0)
            (folder / name).write(file)
    output.note(INVENTORY, state)


def _written(listed: Iterator[_Listed], table: IO[bytes], checksums: IO[bytes]) -> Iterator[Entry]:
    """Each entry, once its lines are in both files."""
    # Without the byte order mark, Excel misreads names beyond ASCII.
    text = io.TextIOWrapper(table, "utf-8-sig", "backslashreplace", newline="")
    writer = csv.writer(text)
    writer.writerow(COLUMNS)
    for each in listed:
        writer.writerow(as_text(cell) if isinstance(cell, str) else cell for cell in _cells(each))
        for path, sha256 in ((each.entry.copy, each.entry.sha256), *spread_files(each.spread)):
            if path and sha256:
                checksums.write(_checksum_line(sha256, path).encode())
        yield each.entry
    text.detach()


def _checksum_line(sha256: str, path: str) -> str:
    """As GNU's sha256sum writes it: a backslash first says that the name has escapes."""
    escaped = path.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r")
    return "\\" * (escaped != path) + f"{sha256}  {escaped}\n"


def _cells(listed: _Listed) -> tuple[Any, ...]:
    entry = listed.entry
    levels = (None if each is None else round(each, 2) for each in (entry.changed, entry.noise))
    overrides = (f"{key}={value}" for key, value in entry.overrides.items())
    return (
        *(entry.id, entry.status, entry.copy, *(entry.size or (None, None)), entry.pages or None, *levels),
        *(" ".join(entry.repairs), " ".join(entry.flags), " ".join(overrides), "; ".join(entry.left_out), entry.error),
        *(listed.size, entry.sha256, listed.original_sha256, entry.account),
    )


def _listed(row: Mapping[str, Any], facts: Circumstances) -> _Listed:
    scan_id, details = row["id"], json.loads(row["details"])
    error, original = facts.damaged.get(scan_id, row["error"]), details.get("original", {})
    linked = original.get("linked", scan_id.lower().endswith(_BROWSERS_OPEN))
    absent = facts.present is not None and facts.present.get(scan_id) is None
    entry = Entry(
        id=scan_id,
        status="failed" if error else "ok",
        error=error and error.removeprefix(f"{scan_id}: "),
        copy=row["image"] and row["image"]["path"],
        original=scan_id if linked else None,
        changed=details.get("changed"),
        flags=(*details.get("flags", ()), *[ORIGINAL_MISSING] * absent),
        repairs=repaired_kinds(details),
        left_out=tuple(details.get("left_out", ())),
        noise=noise_levels(details),
        size=tuple(details["size"]) if "size" in details else None,
        pages=details.get("pages", 0),
        sha256=details.get("sha256"),
        overrides=_in_words(details.get("overrides", {}), facts.kernels),
        previews=details.get("previews"),
        account=account(details),
    )
    return _Listed(entry, details.get("bytes"), original.get("sha256"), details.get("spread", {}))


def _in_words(overrides: Mapping[str, Any], kernels: Mapping[str, str]) -> dict[str, str]:
    """As the cells of a CSV file would give them."""
    stated = {key: value for key, value in overrides.items() if value is not None and key != "masks"}
    words = {key: value if isinstance(value, str) else json.dumps(value) for key, value in stated.items()}
    words |= {"kernel": kernels.get(words["kernel"], words["kernel"])} if "kernel" in words else {}
    return words | ({"repair": ",".join(overrides["repair"]) or "none"} if "repair" in overrides else {})
