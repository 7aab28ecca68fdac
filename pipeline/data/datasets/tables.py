"""Which files of an input are Parquet that counts, and the columns that are kept in their folders' names."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from urllib.parse import unquote

import pyarrow as pa

from pipeline.data.datasets import delta
from pipeline.data.images.codec import has_image_extension, has_image_signature
from pipeline.data.storage.listing import Listing, files_below
from pipeline.data.storage.location import Location, printable
from pipeline.data.storage.parquet import is_parquet
from pipeline.data.storage.prefetch import prefetched
from pipeline.errors import Refused

MAX_IMAGES_OPENED = 64
"""The search for Parquet with no extension ends when it has met this many images, and no such Parquet."""
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"

# Hive, Trino and Athena write no extension. Other writers end a name with a counter or with the codec.
_HAS_EXTENSION = re.compile(r"\.(?!(?:c?\d+|snappy|gz|gzip|zstd?|lz4|br|brotli)\Z)\w{1,12}\Z", re.IGNORECASE)
_PARTITION = re.compile(r"([^=]+)=(.*)", re.DOTALL)
_ICEBERG_METADATA = re.compile(r"(?:v\d+|\d+-[0-9a-f-]{36})(?:\.gz)?\.metadata\.json(?:\.gz)?")
_DENIED = re.compile(r"denied|forbidden|authoriz|permission", re.IGNORECASE)

Partition = Mapping[str, str | None]
"""The columns that have one value for a whole file, and are stored outside it. The values are text."""


@dataclass
class Tables:
    files: dict[str, Partition] = field(default_factory=dict)
    """By their sorted paths below the input's root."""
    types: dict[str, pa.DataType] = field(default_factory=dict)
    """Of the partition columns for which a Delta table declares one."""
    notes: list[str] = field(default_factory=list)


def find_tables(listing: Listing, needed: Callable[[Location], bool]) -> Tables:
    """The listing's Parquet files, without those that a Delta table no longer has.

    A table that cannot be read rightly is refused if any of its files is `needed`. Otherwise it is something like
    a catalogue beside the images, and its files count as plain ones.
    """
    root, tables = listing.root, Tables()
    folders: dict[str, list[str]] = defaultdict(list)
    for name in _parquet_files(listing):
        if printable(name) != name:
            raise Refused(f"{root / printable(name)} has a name that is not UTF-8. Rename it.")
        folders[posixpath.dirname(name)].append(name)
    members: dict[tuple[str, Location], dict[str, str]] = defaultdict(dict)
    for folder, owner in _owners(root, list(folders)):
        if owner is None:
            tables.files |= dict.fromkeys(folders[folder], _hive_partition(root, folder))
        else:
            kind, table, below = owner
            members[kind, table] |= {posixpath.join(below, posixpath.basename(name)): name for name in folders[folder]}
    for (kind, table), names in members.items():
        try:
            if kind != "Delta":
                raise Refused(
                    f"{table} is an Apache {kind} table, whose files may hold deleted and outdated rows, "
                    f"so it cannot be read here. {delta.EXPORT}"
                )
            _add_live_files(tables, root, table, names)
        except Refused:
            if any(needed(root / name) for name in names.values()):
                raise
            tables.files |= {name: {} for name in names.values()}
    if members and not tables.files and any(needed(root / name) for names in folders.values() for name in names):
        raise Refused(f"input {root} has no rows. {tables.notes[0]} Give the folder of a table that has some.")
    tables.files = dict(sorted(tables.files.items()))
    return tables


def _parquet_files(listing: Listing) -> list[str]:
    """Those with Parquet's extension, and those with none that start as Parquet does. One lone file may have any."""
    named: list[str] = []
    alone = len(listing.names) == 1

    def unsure(names: Iterator[str]) -> Iterator[str]:
        for name in names:
            if is_parquet(name):
                named.append(name)
            elif not _HAS_EXTENSION.search(name) or (alone and not has_image_extension(name)):
                yield name

    bare, images, rest = [], 0, iter(listing.names)
    for name, head in prefetched(listing.root, lambda name: (name, _head(listing.root / name)), unsure(rest)):
        if head.startswith((b"PAR1", b"PARE")):
            bare.append(name)
        elif not bare and (images := images + has_image_signature(head)) >= MAX_IMAGES_OPENED:
            break
    return [*named, *filter(is_parquet, rest), *bare]


def _head(file: Location) -> bytes:
    """A local file that cannot be read is left to the search for images, which reports it."""
    try:
        return file.read(32)
    except OSError as error:
        if file.scheme and not _DENIED.search(str(error)):
            raise
        return b""


def _hive_partition(root: Location, folder: str) -> Partition:
    """The folders named COLUMN=VALUE below the root, and those in which the root's own path ends."""
    above = list(takewhile(_PARTITION.fullmatch, reversed(root.path.split("/"))))
    pairs = filter(None, (_PARTITION.fullmatch(printable(part)) for part in [*reversed(above), *folder.split("/")]))
    return {_unescaped(pair[1]): None if pair[2] == HIVE_NULL else _unescaped(pair[2]) for pair in pairs}


def _unescaped(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:
        return text


def _owners(root: Location, folders: Sequence[str]) -> Iterator[tuple[str, tuple[str, Location, str] | None]]:
    """For each folder, the nearest table that holds it: its format, its place, and the folder's path below it."""
    places = {folder: root / folder if folder else root for folder in folders}
    # A link may lead into a table, and a table's own folder may be a link that leads out of it.
    ways = {folder: list(dict.fromkeys([place, place.real()])) for folder, place in places.items()}
    above = list({each: None for starts in ways.values() for start in starts for each in _upwards(start)})
    kinds = dict(zip(above, prefetched(root, _table_format, above), strict=True))
    for folder, starts in ways.items():
        found = (
            (kind, table, start.path.removeprefix(table.path).strip("/"))
            for start in starts
            for table in _upwards(start)
            if (kind := kinds[table])
        )
        yield folder, next(found, None)


def _upwards(folder: Location) -> Iterator[Location]:
    while folder.name:
        yield folder
        folder = folder.parent


def _table_format(folder: Location) -> str | None:
    try:
        if (folder / delta.LOG).exists():
            return "Delta"
        if (folder / ".hoodie").exists():
            return "Hudi"
        metadata = folder / "metadata"
        described = metadata.children() if metadata.exists() and not metadata.is_file() else []
        return "Iceberg" if any(_ICEBERG_METADATA.fullmatch(each.name) for each in described) else None
    except OSError as error:
        # Credentials often reach the input and nothing above it.
        if not _DENIED.search(str(error)):
            raise
        return None


def _add_live_files(tables: Tables, root: Location, table: Location, names: Mapping[str, str]) -> None:
    """`names` gives the input's name for each path below the table."""
    snapshot = delta.read_snapshot(table)
    # A pattern may leave out live files on purpose. One that is not there at all is lost.
    scope = root if table.holds(root) else table
    if unlisted := [path for path in snapshot.files if path not in names and scope.holds(table / path)]:
        there = {(scope / name).path for name, _ in files_below(scope)}
        for path in (each for each in unlisted if (table / each).path not in there):
            raise Refused(f"{table} is a Delta table that lacks its file {path}. Restore that from a copy.")
    tables.files |= {name: snapshot.files[path] for path, name in names.items() if path in snapshot.files}
    for column, kind in snapshot.types.items():
        tables.types[column] = kind if tables.types.get(column, kind) == kind else pa.string()
    if dead := len(names.keys() - snapshot.files.keys()):
        tables.notes.append(
            f"Files that are not in the latest version of the Delta table {table} are left out ({dead:,})."
        )
