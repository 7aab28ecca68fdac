"""Datasets of clean images: folders, Parquet in the Hugging Face layout, WebDataset tars, and arrays."""

import json
import posixpath
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.data.datasets.arrays import read_stack, stack_runs
from pipeline.data.datasets.file_kinds import pictures_and_arrays
from pipeline.data.datasets.image_cells import climbs_out, image_bytes
from pipeline.data.datasets.image_columns import (
    ImageColumns,
    has_array_column,
    has_image_column,
    image_columns,
    partition_label,
)
from pipeline.data.datasets.tables import Partition, Tables, find_tables
from pipeline.data.datasets.webdataset import UNPACK, index_tar, is_compressed_tar, is_tar, read_samples
from pipeline.data.images.codec import read_image
from pipeline.data.storage.listing import Listing, list_input
from pipeline.data.storage.location import Location
from pipeline.data.storage.parquet import (
    check_row_sizes,
    is_parquet,
    null_count,
    open_parquet,
    read_batches,
)
from pipeline.data.storage.prefetch import prefetched
from pipeline.errors import Refused

MAX_PREFETCHED_BYTES = 2 * 2**20
GROUPS_AT_ONCE = 8
_SPLIT = re.compile(r"(?:^|/)(train|test|val|valid|validation)(?:-\d|/|\.parquet|\.tar)", re.IGNORECASE)


class Chunk(NamedTuple):
    """What is read in one go: an image file, one row group of a Parquet file, or a run of a tar or a stack."""

    name: str
    group: int | None = None
    first_row: int = 0
    rows: int = 1
    offset: int | None = None
    """In a tar, the byte at which the run starts. In a stack of arrays, 0."""
    stamp: int | None = None
    """Of a file of measurements, as it was when its ids were checked."""
    partition: str | None = None
    """The file's partition values as JSON, which can be hashed and kept in a table."""

    def partition_values(self) -> Partition:
        return json.loads(self.partition or "{}")


class Entry(NamedTuple):
    """One image, still encoded."""

    row: int
    """Within its chunk."""
    id: str
    content: bytes
    label: str | int | None

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.content) >> 1


@dataclass(frozen=True)
class ImageSource:
    root: Location
    chunks: list[Chunk]
    notes: list[str]
    """What the user may not expect of this input."""

    @property
    def count(self) -> int:
        return sum(chunk.rows for chunk in self.chunks)

    def first(self, limit: int | None) -> "ImageSource":
        if limit is None:
            return self
        chunks = []
        for chunk in self.chunks:
            if limit > 0:
                chunks.append(chunk._replace(rows=min(chunk.rows, limit)))
            limit -= chunk.rows
        return ImageSource(self.root, chunks, self.notes)

    def shards(self, images: int) -> list[list[Chunk]]:
        """The chunks in order, in lists of about that many images."""
        shards: list[list[Chunk]] = []
        held = images
        for chunk in self.chunks:
            if held >= images:
                shards.append([])
                held = 0
            shards[-1].append(chunk)
            held += chunk.rows
        return shards


def find_images(source: Location, without: Location | None = None) -> ImageSource:
    """Parquet files with an image column and tars, if there are any. Otherwise image files, and otherwise arrays."""
    listing = list_input(source, without).in_utf8()
    root = listing.root
    tables = find_tables(listing, has_image_column)
    groups = _row_groups(root, tables)
    chunks = [chunk for found in groups.values() for chunk in found or []]
    runs, notes = _tar_runs(root, [name for name in listing.names if is_tar(name)])
    # img2dataset writes each shard's captions and addresses to a Parquet file of the same name.
    shards = {chunk.name.rpartition(".")[0] for chunk in runs}
    unused = [name for name, found in groups.items() if found is None and name.rpartition(".")[0] not in shards]
    files, arrays = pictures_and_arrays(
        root, [name for name in listing.names if not (name in groups or is_parquet(name) or is_tar(name))]
    )
    if (chunks or runs) and files:
        held = "Parquet" if chunks else "tars"
        notes.append(f"The input holds {held}, so its {len(files):,} loose image files are not read by themselves.")
    chunks = chunks + runs or [Chunk(name) for name in files]
    if chunks and arrays:
        notes.append(
            f"The input holds pictures, so its {len(arrays):,} .npy or DICOM files are left out, such as {arrays[0]}. "
            "To read those instead, give their own folder, or a pattern such as 'scans/*.dcm'."
        )
    chunks = chunks or _arrays(listing, bool(tables.files), arrays, notes)
    read = {chunk.name for chunk in chunks} if unused else set()
    notes += [f"{name} has no image column, and is left out." for name in unused if name not in read] + tables.notes
    if compressed := [name for name in listing.names if is_compressed_tar(name)]:
        if not chunks:
            raise Refused(f"{root / compressed[0]} is compressed. {UNPACK}")
        notes.append(f"Compressed tars are left out ({len(compressed):,}), such as {compressed[0]}. {UNPACK}")
    if not chunks:
        raise Refused(
            f"input {source} holds no images. Give a folder of image files, .npy or DICOM, WebDataset tars, "
            "or Parquet with a column `image`, `jpg`, `png` or `webp` of bytes or struct<bytes, path>, "
            "or with numbers in `x` and their shape in `x_shape`."
        )
    splits = sorted({found[1].lower() for chunk in chunks if (found := _SPLIT.search(chunk.name))})
    if len(splits) > 1:
        notes.append(f"The input holds the splits {' and '.join(splits)}, and all are read. For one: {root}/train*")
    return ImageSource(root, chunks, notes)


def _arrays(listing: Listing, has_parquet: bool, files: Sequence[str], notes: list[str]) -> list[Chunk]:
    """Parquet with a column of arrays, if there is any. Otherwise the .npy and DICOM files."""
    root = listing.root
    groups = _row_groups(root, find_tables(listing, has_array_column), has_array_column) if has_parquet else {}
    if chunks := [chunk for found in groups.values() for chunk in found or []]:
        notes += [f"The input holds Parquet, so its {len(files):,} .npy or DICOM files are left out."] if files else []
        return chunks
    stacks = [name for name in files if name.lower().endswith(".npy")]
    runs = dict(zip(stacks, prefetched(root, stack_runs, (root / name for name in stacks)), strict=True))
    for name in files:
        own = [Chunk(name, first_row=first, rows=rows, offset=0) for first, rows in runs.get(name, ())]
        chunks += own or [Chunk(name)]
    return chunks


def _tar_runs(root: Location, names: Sequence[str]) -> tuple[list[Chunk], list[str]]:
    """Their chunks, and notes on what is left out."""
    indices = dict(zip(names, prefetched(root, index_tar, (root / name for name in names)), strict=True))
    notes = [f"{name} holds no images, and is left out." for name, index in indices.items() if not index.runs]
    if others := sum(index.left_out for index in indices.values()):
        notes.append(
            f"A sample has one image, so those that share its name up to the first dot are left out ({others:,})."
        )
    chunks = [Chunk(name, rows=rows, offset=offset) for name, index in indices.items() for offset, rows in index.runs]
    return chunks, notes


def _row_groups(
    root: Location, tables: Tables, has_column: Callable[[Location, pa.Schema], bool] = has_image_column
) -> dict[str, list[Chunk] | None]:
    """The chunks of each file, or None for one with no image column."""

    def chunks_of(name: str) -> list[Chunk] | None:
        partition = json.dumps(tables.files[name]) if tables.files[name] else None
        with open_parquet(root / name) as reader:
            if not has_column(root / name, reader.schema_arrow):
                return None
            check_row_sizes(root / name, reader)
            chunks, first_row = [], 0
            for group in range(reader.num_row_groups):
                rows = reader.metadata.row_group(group).num_rows
                chunks += [Chunk(name, group, first_row, rows, partition=partition)] if rows else []
                first_row += rows
            return chunks

    return dict(zip(tables.files, prefetched(root, chunks_of, tables.files), strict=True))


def paths_are_ids(source: ImageSource) -> bool:
    """Whether `image.path` tells all rows apart that have no `id`. A duplicated `id` is refused."""
    ids: set[str] = set()
    paths: set[str] = set()
    usable = True
    for name in sorted({chunk.name for chunk in source.chunks if chunk.group is not None}):
        file = source.root / name
        columns = image_columns(file)
        # A batch at a time, because a few bytes can repeat one value a billion times.
        if columns.id:
            for row_id in (str(each) for each in _cells(file, columns.id) if each is not None):
                if row_id in ids:
                    raise Refused(
                        f'input {source.root}: the id "{row_id:.200}" is duplicated. Give each row an id of its own.'
                    )
                ids.add(row_id)
        elif columns.by_format or not columns.images:
            usable = False
        elif usable:
            for path in _cells(file, columns.images[0] + ".path"):
                usable = isinstance(path, str) and bool(path) and path not in paths and not climbs_out(path)
                if not usable:
                    break
                paths.add(path)
    return usable and paths.isdisjoint(ids)


def _cells(file: Location, column: str) -> Iterator[Any]:
    """One column, or one field of a struct. Where there is no such field, each batch gives None."""
    for batch in read_batches(file, None, [column]):
        found = pa.Table.from_batches([batch]).flatten()
        yield from found.column(0).to_pylist() if found.num_columns else [None]


def read_chunks(root: Location, chunks: Sequence[Chunk], by_path: bool = False) -> Iterator[Iterable[Entry]]:
    """The entries of each chunk in turn. On an object store, small image files are fetched many at a time."""

    def fetch(chunk: Chunk) -> Iterable[Entry]:
        if root.scheme and chunk.group is None and chunk.offset is None:
            # A large file takes far longer to decode than to ask for, and many of them would fill the memory.
            with (root / chunk.name).open() as file:
                if file.size() <= MAX_PREFETCHED_BYTES:
                    return [_file_entry(chunk.name, file.read())]
        return read_chunk(root, chunk, by_path)

    return prefetched(root, fetch, chunks)


def _file_entry(name: str, content: bytes) -> Entry:
    return Entry(0, name, content, posixpath.basename(posixpath.dirname(name)) or None)


def read_chunk(root: Location, chunk: Chunk, by_path: bool = False) -> Iterator[Entry]:
    """A file's id is its path, and its label its folder. A row's id is its `id`, else its path or FILE#ROW.

    A tar's member has the id that it would have as a file, were the tar a folder.
    """
    file = root / chunk.name
    if chunk.offset is not None and not is_tar(chunk.name):
        for row, content in enumerate(read_stack(file, chunk.first_row, chunk.rows)):
            yield _file_entry(chunk.name, content)._replace(row=row, id=f"{chunk.name}#{chunk.first_row + row}")
        return
    if chunk.offset is not None:
        for row, (path, content, label) in enumerate(read_samples(file, chunk.offset, chunk.rows)):
            yield Entry(row, f"{chunk.name}/{path}", content, label)
        return
    if chunk.group is None:
        yield _file_entry(chunk.name, read_image(file))
        return
    columns, of_file = image_columns(file), partition_label(chunk.partition_values())
    rows = _rows(file, chunk, [*columns.images, columns.id, columns.label, columns.status])
    arrays = columns.array.contents(file, chunk.group) if columns.array else repeat(None)
    for (row, values), array in zip(rows, arrays, strict=False):
        if array is not None or not columns.records_failure(values):
            label = values[columns.label] if columns.label else of_file
            label = label if isinstance(label, int | None) else str(label)
            name = _row_id(chunk, row, columns, values, by_path)
            image = columns.image(values)
            yield Entry(row, name, image_bytes(array if image is None else image, file.parent), label)


def image_rows(listing: Listing) -> Iterator[tuple[Chunk, int, str]]:
    """The chunk, the row within it and the id of each image in the listing's Parquet, as `degrade` names them."""
    root = listing.root
    groups = _row_groups(root, find_tables(listing, has_image_column))
    chunks = [chunk for found in groups.values() for chunk in found or []]
    by_path = paths_are_ids(ImageSource(root, chunks, []))

    def rows_of(chunk: Chunk) -> list[tuple[Chunk, int, str]]:
        file = root / chunk.name
        columns = image_columns(file)
        failures = _failures(file, chunk, columns)
        rows = _rows(file, chunk, [columns.id or (columns.images[0] + ".path" if by_path else None)])
        return [
            (chunk, row, _row_id(chunk, row, columns, values, by_path)) for row, values in rows if row not in failures
        ]

    for rows in prefetched(root, rows_of, chunks, GROUPS_AT_ONCE):
        yield from rows


def _rows(file: Location, chunk: Chunk, columns: Sequence[str | None]) -> Iterator[tuple[int, dict[str, Any]]]:
    batches = read_batches(file, chunk.group, [name for name in columns if name])
    return zip(range(chunk.rows), (each for batch in batches for each in batch.to_pylist()), strict=False)


def _row_id(chunk: Chunk, row: int, columns: ImageColumns, values: dict[str, Any], by_path: bool) -> str:
    given = values[columns.id] if columns.id else columns.image(values)["path"] if by_path else None
    return f"{chunk.name}#{chunk.first_row + row}" if given is None else str(given)


def _failures(file: Location, chunk: Chunk, columns: ImageColumns) -> set[int]:
    """The rows that record a failure. The images are read only if the statuses and the footer do not settle it."""
    statuses = _rows(file, chunk, [columns.status]) if columns.status else ()
    failed = {row for row, values in statuses if str(values[columns.status or ""]).startswith("failed")}
    if columns.by_format:
        settled = len(columns.images) == 1 and null_count(file, chunk.group or 0, columns.images[0]) == len(failed)
    else:
        settled = not failed
    if settled:
        return failed
    rows = _rows(file, chunk, [*columns.images, columns.status])
    return {row for row, values in rows if columns.records_failure(values)}
