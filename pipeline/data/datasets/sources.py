"""Datasets of clean images: folders, Parquet in the Hugging Face layout, and WebDataset tars."""

import os
import posixpath
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.data.datasets.webdataset import UNPACK, index_tar, is_compressed_tar, is_tar, read_samples
from pipeline.data.images.codec import Unreadable, has_image_extension, has_image_signature, read_image
from pipeline.data.results.manifest import IMAGES, MANIFEST, RESULTS
from pipeline.data.storage.location import Listing, Location, list_input
from pipeline.data.storage.parquet import check_row_sizes, is_parquet, match_columns, open_parquet, read_batches
from pipeline.data.storage.prefetch import prefetched
from pipeline.errors import Refused
from pipeline.settings import parse_json

IMAGE_COLUMNS = ("image", "img")
LABEL_COLUMNS = ("label", "labels", "class", "fine_label")
MAX_PATH_BYTES, MAX_NAME_BYTES = 1024, 255
MAX_PREFETCHED_BYTES = 2 * 2**20
_SPLIT = re.compile(r"(?:^|/)(train|test|val|valid|validation)(?:-\d|/|\.parquet|\.tar)", re.IGNORECASE)


class Chunk(NamedTuple):
    """What is read in one go: an image file, one row group of a Parquet file, or a run of a tar's samples."""

    name: str
    group: int | None = None
    first_row: int = 0
    rows: int = 1
    offset: int | None = None
    """In a tar, the byte at which the run starts."""
    stamp: int | None = None
    """Of a file of measurements, as it was when its ids were checked."""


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
    """Parquet files with an image column and tars, if there are any. Otherwise the image files."""
    listing = list_input(source, without).in_utf8()
    root = listing.root
    tables = [name for name in listing.names if is_parquet(name)]
    groups = dict(zip(tables, prefetched(root, partial(_row_groups, root), tables), strict=True))
    chunks = [chunk for found in groups.values() for chunk in found or []]
    runs, notes = _tar_runs(root, [name for name in listing.names if is_tar(name)])
    # img2dataset writes each shard's captions and addresses to a Parquet file of the same name.
    shards = {chunk.name.rpartition(".")[0] for chunk in runs}
    unused = [name for name, found in groups.items() if found is None and name.rpartition(".")[0] not in shards]
    notes += [f"{name} has no image column, and is left out." for name in unused]
    files = images_among(root, [name for name in listing.names if name not in groups and not is_tar(name)])
    if (chunks or runs) and files:
        held = "Parquet" if chunks else "tars"
        notes.append(f"The input holds {held}, so its {len(files):,} loose image files are not read by themselves.")
    chunks = chunks + runs or [Chunk(name) for name in files]
    if compressed := [name for name in listing.names if is_compressed_tar(name)]:
        if not chunks:
            raise Refused(f"{root / compressed[0]} is compressed. {UNPACK}")
        notes.append(f"Compressed tars are left out ({len(compressed):,}), such as {compressed[0]}. {UNPACK}")
    if not chunks:
        raise Refused(
            f"input {source} holds no images. Give a folder of image files, WebDataset tars, "
            "or Parquet with a column `image` of struct<bytes, path>."
        )
    splits = sorted({found[1].lower() for chunk in chunks if (found := _SPLIT.search(chunk.name))})
    if len(splits) > 1:
        notes.append(f"The input holds the splits {' and '.join(splits)}, and all are read. For one: {root}/train*")
    return ImageSource(root, chunks, notes)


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


def images_among(root: Location, names: Sequence[str]) -> list[str]:
    """Those with an image's extension, and those of the others that start as an image does."""
    unsure = [name for name in names if not has_image_extension(name)]
    answers = prefetched(root, _starts_as_image, (root / name for name in unsure))
    others = {name for name, yes in zip(unsure, answers, strict=True) if not yes}
    return [name for name in names if name not in others]


def _starts_as_image(file: Location) -> bool:
    """Whether a file begins as an image does. One that may not be read counts, so that it is reported."""
    try:
        return has_image_signature(file.read(32))
    except PermissionError:
        return True
    except OSError:
        # A link may lead nowhere, or back to itself.
        if file.exists() if file.scheme else os.path.exists(file.path):
            raise
        return False


def _is_encoded_image(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)


def _columns(file: Location, schema: pa.Schema) -> dict[str, str]:
    """The file's names for `image`, `label`, `id` and `status`, where it has them."""
    found = match_columns(file, schema, [*IMAGE_COLUMNS, *LABEL_COLUMNS, "id", "status"])
    images = [found[name] for name in IMAGE_COLUMNS if name in found]
    labels = [found[name] for name in LABEL_COLUMNS if name in found]
    images = [name for name in images if _is_encoded_image(schema.field(name).type)]
    chosen = {key: names[0] for key, names in (("image", images), ("label", labels)) if names}
    return chosen | {key: found[key] for key in ("id", "status") if key in found}


def has_image_column(file: Location, schema: pa.Schema) -> bool:
    return "image" in _columns(file, schema)


def _row_groups(root: Location, name: str) -> list[Chunk] | None:
    with open_parquet(root / name) as reader:
        if not has_image_column(root / name, reader.schema_arrow):
            return None
        check_row_sizes(root / name, reader)
        chunks, first_row = [], 0
        for group in range(reader.num_row_groups):
            rows = reader.metadata.row_group(group).num_rows
            chunks += [Chunk(name, group, first_row, rows)] if rows else []
            first_row += rows
        return chunks


def class_names(file: Location) -> Sequence[str]:
    """The names that Hugging Face's metadata gives to a Parquet file's integer labels, if it does."""
    with open_parquet(file) as reader:
        schema = reader.schema_arrow
    remedy = "Write the file again, with sound metadata or none."
    try:
        names = parse_json((schema.metadata or {}).get(b"huggingface", b"{}"))
    except ValueError as error:
        raise Refused(f"{file}: its huggingface metadata cannot be read as JSON ({error}). {remedy}") from error
    for key in ("info", "features", _columns(file, schema).get("label"), "names"):
        names = names.get(key) if isinstance(names, dict) else None
    if names is not None and not (isinstance(names, list) and all(isinstance(name, str | int) for name in names)):
        raise Refused(f"{file}: its huggingface metadata has the class names {names!r:.80}, not a list. {remedy}")
    return [str(name) for name in names or ()]


def climbs_out(path: str) -> bool:
    """Whether a program that took this for a file's name, on any system, could end up above its folder."""
    return ".." in path and ".." in re.split(r"[/\\]", path)


def paths_are_ids(source: ImageSource) -> bool:
    """Whether `image.path` tells all rows apart that have no `id`. A duplicated `id` is refused."""
    ids: set[str] = set()
    paths: set[str] = set()
    usable = True
    for name in sorted({chunk.name for chunk in source.chunks if chunk.group is not None}):
        file = source.root / name
        with open_parquet(file) as reader:
            columns = _columns(file, reader.schema_arrow)
        # A batch at a time, because a few bytes can repeat one value a billion times.
        if "id" in columns:
            for row_id in (str(each) for each in _cells(file, columns["id"]) if each is not None):
                if row_id in ids:
                    raise Refused(
                        f'input {source.root}: the id "{row_id:.200}" is duplicated. Give each row an id of its own.'
                    )
                ids.add(row_id)
        elif usable:
            for path in _cells(file, columns["image"] + ".path"):
                usable = isinstance(path, str) and bool(path) and path not in paths and not climbs_out(path)
                if not usable:
                    break
                paths.add(path)
    return usable and paths.isdisjoint(ids)


def _cells(file: Location, column: str, group: int | None = None) -> Iterator[Any]:
    """One column, or one field of a struct. Where there is no such field, each batch gives None."""
    for batch in read_batches(file, group, [column]):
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
    if chunk.offset is not None:
        for row, (path, content, label) in enumerate(read_samples(file, chunk.offset, chunk.rows)):
            yield Entry(row, f"{chunk.name}/{path}", content, label)
        return
    if chunk.group is None:
        yield _file_entry(chunk.name, read_image(file))
        return
    for row, name, image, label in _table_rows(file, chunk, by_path, with_bytes=True):
        yield Entry(row, name, image_bytes(image, file.parent), label if isinstance(label, int | None) else str(label))


def image_rows(listing: Listing) -> Iterator[tuple[Chunk, int, str]]:
    """The chunk, the row within it and the id of each image in the listing's Parquet, as `degrade` names them."""
    root = listing.root
    names = Listing(root, list(filter(is_parquet, listing.names))).in_utf8().names
    chunks = [chunk for found in prefetched(root, partial(_row_groups, root), names) for chunk in found or []]
    by_path = paths_are_ids(ImageSource(root, chunks, []))
    for chunk in chunks:
        for row, name, _, _ in _table_rows(root / chunk.name, chunk, by_path, with_bytes=False):
            yield chunk, row, name


def _table_rows(file: Location, chunk: Chunk, by_path: bool, with_bytes: bool) -> Iterator[tuple[int, str, Any, Any]]:
    """The place, id, image and label of each row, but for those that record a failure in place of an image."""
    with open_parquet(file) as reader:
        columns = _columns(file, reader.schema_arrow)
    wanted = dict(columns)
    if not with_bytes and not ("status" in columns and "failed" in _cells(file, columns["status"], chunk.group)):
        del wanted["image"]
        wanted |= {"image": columns["image"] + ".path"} if by_path and "id" not in columns else {}
    batches = read_batches(file, chunk.group, list(wanted.values()))
    for row, values in zip(range(chunk.rows), (each for batch in batches for each in batch.to_pylist()), strict=False):
        image, label, row_id, status = (values.get(columns.get(key, "")) for key in ("image", "label", "id", "status"))
        if status == "failed" and image is None:
            continue
        row_id = image["path"] if by_path and "id" not in columns else row_id
        yield row, f"{chunk.name}#{chunk.first_row + row}" if row_id is None else str(row_id), image, label


def image_bytes(image: Any, folder: Location) -> bytes:
    """The content of a `struct<bytes, path>`. A path counts only where it stays below the Parquet file's folder."""
    content, path = (image.get("bytes"), image.get("path")) if isinstance(image, dict) else (image, None)
    if content is not None:
        return content if isinstance(content, bytes) else Unreadable("its bytes are not binary. Store the image's file")
    if not path:
        return Unreadable("it has neither bytes nor a path")
    if str(path).startswith(f"{IMAGES}/") and folder.name == RESULTS and (folder.parent / MANIFEST).exists():
        folder = folder.parent  # An archive's restored files lie beside its results.
    if not isinstance(path, str) or climbs_out(path) or not folder.holds(file := folder / posixpath.normpath(path)):
        return Unreadable(f"its path {path!r:.200} leaves the Parquet file's folder. Move the image below that")
    # Storage reports an impossible name as a fault of its own, which would end the job.
    name = file.path.removeprefix(folder.path).encode()
    possible = b"\0" not in name and len(name) <= MAX_PATH_BYTES and max(map(len, name.split(b"/"))) <= MAX_NAME_BYTES
    if not (possible and file.is_file()):
        return Unreadable(f"its path {path!r:.200} names no file below the Parquet file's folder")
    return read_image(file)
