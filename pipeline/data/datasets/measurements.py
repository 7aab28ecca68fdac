"""The measurement format: checking a dataset, and reading its rows. docs/formats.md describes it."""

import hashlib
import json
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.data.datasets.ids import check_ids, plain
from pipeline.data.datasets.image_cells import climbs_out, image_bytes
from pipeline.data.datasets.partitions import FROM_FOLDERS, RENAMED, place_partition
from pipeline.data.datasets.sources import Chunk
from pipeline.data.datasets.tables import Partition, Tables, find_tables
from pipeline.data.datasets.tensor_cells import (
    MAX_JSON_CHARACTERS,
    Shape,
    cell_shape,
    cell_tensor,
    cell_values,
    small_cell,
)
from pipeline.data.images.values import read_values
from pipeline.data.results.schemas import RESULT_COLUMNS, check_version
from pipeline.data.storage.listing import Listing
from pipeline.data.storage.location import Location
from pipeline.data.storage.parquet import (
    check_row_sizes,
    group_bytes,
    match_columns,
    open_parquet,
    read_batches,
    stamp,
)
from pipeline.errors import BadRow, Refused, Stopped
from pipeline.settings import parse_json
from pipeline.units import UNIT, ValueRange

SHARE_ROWS, SHARE_BYTES = 4096, 256 * 2**20

RowId = str | int


@dataclass
class Measurement:
    """One row. If `fault` is set, only `id`, `file`, `digest` and `carried` count."""

    id: RowId
    file: str
    carried: dict[str, Any]
    digest: str = ""
    fault: str | None = None
    tensors: dict[str, np.ndarray] = field(default_factory=dict)
    """`y`, and the operator's own."""
    x_shape: Shape | None = None
    operator: str | None = None
    noise: str | None = None
    truth: bytes | np.ndarray | None = None

    @property
    def batch_key(self) -> tuple[object, ...]:
        """Rows with equal keys can be stacked."""
        shapes = tuple((name, values.shape) for name, values in self.tensors.items())
        return self.fault is None, shapes, self.x_shape, self.operator, self.noise

    @property
    def pixels(self) -> int:
        return math.prod((self.x_shape or self.tensors["y"].shape)[-2:]) if self.fault is None else 1

    def true_image(self, shape: Shape, units: ValueRange = UNIT) -> np.ndarray | None:
        """In the data's own units, for a prior with this range."""
        if self.truth is None:
            return None
        try:
            truth = read_values(self.truth, units).array if isinstance(self.truth, bytes) else self.truth
        except BadRow as error:
            raise BadRow(f"truth cannot be read: {error}") from error
        if truth.size != math.prod(shape) or (truth.ndim > 1 and truth.shape[-2:] != shape[-2:]):
            raise BadRow(f"truth has the shape {list(truth.shape)}, but the unknown has {list(shape)}.")
        truth = truth.astype(np.float32, copy=False)
        if not np.isfinite(truth).all() or np.abs(units.to_unit(truth)).max() > 4:
            raise BadRow(f"truth reaches {np.abs(truth).max():g}, but the prior's values are on {units}.")
        return truth.reshape(shape)


class Layout(NamedTuple):
    """What a reader must know of a whole dataset."""

    root: Location
    id_type: pa.DataType
    tensors: tuple[str, ...]
    carried: pa.Schema


@dataclass(frozen=True)
class MeasurementSet:
    layout: Layout
    shards: list[list[Chunk]]
    """Row groups in order, in lists that are worth a task each."""
    columns: frozenset[str]
    """The known columns that any file has."""
    total: int
    """Rows, with those past the limit."""
    partitioned: tuple[str, ...]
    """The carried columns that come from folders' names."""
    notes: list[str]

    @property
    def count(self) -> int:
        return sum(chunk.rows for shard in self.shards for chunk in shard)


def _known(tensors: Collection[str]) -> list[str]:
    shaped = ("y", "x", "truth", *tensors)
    return ["id", "operator", "noise", *shaped, *(f"{name}_shape" for name in shaped)]


def _match(file: Location, schema: pa.Schema, tensors: Collection[str]) -> dict[str, str]:
    """The known columns. One with a common name, such as `sampling`, is the user's own unless it has a shape."""
    found = match_columns(file, schema, _known(tensors))
    own = {name for name in tensors if f"{name}_shape" not in found} - {"mask", "kernel"}
    return {name: spelling for name, spelling in found.items() if name not in own}


def find_measurements(listing: Listing, tensors: Collection[str], limit: int | None) -> MeasurementSet:
    """Check columns and ids, reading nothing else. `tensors` are the columns that operators declare."""
    tables = find_tables(listing, needed=lambda file: True)
    names, partitions = list(tables.files), []
    source, total = listing.root / names[0] if len(names) == 1 else listing.root, 0
    id_columns, carried, columns = {}, [], set()
    shards: list[list[Chunk]] = []
    held = math.inf
    left = math.inf if limit is None else limit
    for name in names:
        file = listing.root / name
        now = stamp(file)
        with open_parquet(file) as reader:
            partition = place_partition(tables.files[name], reader, [*_known(tensors), *RESULT_COLUMNS])
            partitions.append(partition)
            found = _check_schema(file, reader.schema_arrow, tensors, partition)
            columns |= {key for key in ("operator", "noise") if partition.get(key)}
            columns |= {key for key, spelling in found.items() if reader.schema_arrow.field(spelling).type != pa.null()}
            others = (each for each in reader.schema_arrow if each.name not in found.values())
            carried.append(pa.schema(map(_without_views, others)))
            check_row_sizes(file, reader)
            # Two rows are enough to show that a folder's id repeats.
            of_folder = pa.array([partition.get("id")] * min(2, reader.metadata.num_rows), pa.string())
            id_columns[name] = found.get("id") or of_folder.cast(tables.types.get("id", pa.string()))
            encoded = json.dumps(partition) if partition else None
            total += reader.metadata.num_rows
            for group in range(reader.num_row_groups):
                metadata = reader.metadata.row_group(group)
                rows = int(min(metadata.num_rows, left))
                if rows and held >= 1:
                    shards.append([])
                    held = 0
                if rows:
                    shards[-1].append(Chunk(name, group, rows=rows, stamp=now, partition=encoded))
                held += max(rows / SHARE_ROWS, group_bytes(metadata) / SHARE_BYTES)
                left -= rows
    if not shards:
        raise Refused(f"input {source} has no rows. Give Parquet files with measurements in them.")
    id_type = check_ids(listing.root, id_columns)
    try:
        unified = pa.unify_schemas(carried, promote_options="permissive")
    except pa.ArrowException as error:
        raise Refused(f"input {source}: its files disagree on a column ({error}). Give it one type.") from error
    of_folders = _partition_types(source, partitions, tables, unified)
    nullable = pa.schema((dict(zip(unified.names, unified.types, strict=True)) | of_folders).items())
    notes = tables.notes + [
        f"Folders give a column {name.removeprefix(RENAMED)}, but that name is taken. Results carry it as {name}."
        for name in of_folders
        if name.startswith(RENAMED) and not any(name in values for values in tables.files.values())
    ]
    layout = Layout(listing.root, id_type, tuple(tensors), nullable)
    return MeasurementSet(layout, shards, frozenset(columns), total, tuple(of_folders), notes)


def _without_views(column: pa.Field) -> pa.Field:
    """delta-rs and DataFusion write text and bytes as views, of which Arrow cannot take single rows."""
    kind = column.type
    if pa.types.is_struct(kind):
        return column.with_type(pa.struct(map(_without_views, kind)))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return column.with_type(
            (pa.list_ if pa.types.is_list(kind) else pa.large_list)(_without_views(kind.value_field))
        )
    if pa.types.is_string_view(kind):
        return column.with_type(pa.string())
    return column.with_type(pa.binary()) if pa.types.is_binary_view(kind) else column


def _partition_types(
    source: Location, partitions: Sequence[Partition], tables: Tables, stored: pa.Schema
) -> dict[str, pa.DataType]:
    """Text, unless other files or a Delta table say otherwise. A guessed type could change as the input grows."""
    types = {}
    for name in dict.fromkeys(name for values in partitions for name in values if name not in FROM_FOLDERS):
        in_files = stored.field(name).type if name in stored.names else pa.null()
        types[name] = tables.types.get(name, pa.string()) if in_files == pa.null() else in_files
        try:
            pa.array([values.get(name) for values in partitions], pa.string()).cast(types[name])
        except pa.ArrowException as error:
            raise Refused(
                f"input {source}: its files and folders disagree on the column {name} ({error}). Give it one type."
            ) from error
    return types


def _check_schema(file: Location, schema: pa.Schema, tensors: Collection[str], partition: Partition) -> dict[str, str]:
    check_version(file, schema)
    found = _match(file, schema, tensors)
    for name in ("id", "y", "y_shape"):
        if name not in found and name not in partition:
            raise Refused(
                f"{file} has no column {name}. Measurements need id, y and y_shape; it has {', '.join(schema.names)}."
            )
    for name in match_columns(file, schema, set(RESULT_COLUMNS) - found.keys() - {"x", "x_shape"}).values():
        raise Refused(f'{file} has a column "{name}", which is a name that results use. Rename it.')
    return found


def _partition_cells(layout: Layout, chunk: Chunk) -> dict[str, pa.Scalar]:
    types = {"id": layout.id_type} | dict(zip(layout.carried.names, layout.carried.types, strict=True))
    values = chunk.partition_values().items()
    return {name: pa.array([text], pa.string()).cast(types.get(name, pa.string()))[0] for name, text in values}


def ids_of(layout: Layout, chunk: Chunk) -> list[RowId]:
    if "id" in (cells := _partition_cells(layout, chunk)):
        return [cells["id"].as_py()]
    with open_parquet(layout.root / chunk.name) as reader:
        name = match_columns(layout.root / chunk.name, reader.schema_arrow, ["id"])["id"]
        return (
            plain(reader.read_row_group(chunk.group, [name]).column(0)).cast(layout.id_type).to_pylist()[: chunk.rows]
        )


def partitioned_ids(measurements: MeasurementSet) -> Iterator[tuple[dict[str, pa.Scalar], list[RowId]]]:
    """The values that each row group takes from its folders' names, with its ids."""
    layout = measurements.layout
    for chunk in (chunk for shard in measurements.shards for chunk in shard if chunk.partition):
        yield _partition_cells(layout, chunk), ids_of(layout, chunk)


def look_up(measurements: MeasurementSet, ids: Collection[RowId]) -> dict[RowId, Measurement]:
    """The rows with these ids. Only the row groups that hold one are read."""
    layout = measurements.layout
    found: dict[RowId, Measurement] = {}
    for chunk in (chunk for shard in measurements.shards for chunk in shard):
        if len(found) == len(ids):
            break
        places = {place for place, row_id in enumerate(ids_of(layout, chunk)) if row_id in ids}
        if places:
            found |= {row.id: row for row in read_measurements(layout, chunk._replace(rows=max(places) + 1), places)}
    return found


def read_measurements(layout: Layout, chunk: Chunk, only: Collection[int] | None = None) -> Iterator[Measurement]:
    """A chunk's rows, or `only` those at these places in it."""
    file = layout.root / chunk.name
    if chunk.stamp not in (None, stamp(file)):
        raise Stopped(f"{file} was rewritten during the job. Run it again: what is finished is kept.")
    left, of_folders = chunk.rows, _partition_cells(layout, chunk)
    for batch in read_batches(file, chunk.group or 0):
        for name, cell in of_folders.items():
            batch = batch.append_column(name, pa.repeat(cell, len(batch)))
        found = _match(file, batch.schema, layout.tensors)
        columns = {name: batch.column(spelling) for name, spelling in found.items()}
        carried = {
            each.name: batch[each.name].cast(each.type) for each in layout.carried if each.name in batch.schema.names
        }
        for index in range(min(left, len(batch))):
            if only is not None and chunk.rows - left + index not in only:
                continue
            cells = {name: column[index] for name, column in columns.items() if column[index].is_valid}
            row_id = cells["id"].as_py()
            # Carried cells stay Arrow: through Python, nanoseconds and extension types would be lost.
            own = {name: column.take([index]) for name, column in carried.items()}
            row = Measurement(str(row_id) if layout.id_type == pa.string() else row_id, chunk.name, own)
            try:
                _fill(row, cells, layout.tensors, file.parent)
            except BadRow as error:
                row.fault = str(error)
            row.digest = _digest(row)
            yield row
        left -= len(batch)
        if left <= 0:
            return


def _fill(row: Measurement, cells: dict[str, pa.Scalar], tensors: Sequence[str], folder: Location) -> None:
    if climbs_out(str(row.id)):
        raise BadRow("the id climbs out of its folder with .., if a file is named after it. Choose another.")
    if "y" not in cells:
        raise BadRow("y is null.")
    row.tensors = {name: cell_tensor(name, cells) for name in ("y", *tensors) if name in cells}
    row.x_shape = cell_shape("x_shape", cells) if "x_shape" in cells else None
    row.operator, row.noise = _json("operator", cells), _json("noise", cells)
    name = "truth" if "truth" in cells else "x"
    if name in cells and isinstance(cells[name], pa.ListScalar):
        row.truth = cell_tensor(name, cells) if f"{name}_shape" in cells else cell_values(name, cells)
    elif name in cells:
        truth = cells[name].as_py()
        if not isinstance(truth, dict | bytes):
            raise BadRow(f"{name} is of type {cells[name].type}. It must be struct<bytes, path> or a list of floats.")
        empty = isinstance(truth, dict) and not any(truth.values())
        row.truth = None if empty else image_bytes(truth, folder)


def _json(name: str, cells: dict[str, pa.Scalar]) -> str | None:
    """One spelling for each meaning, so that equal settings share a batch."""
    value = small_cell(name, cells[name]) if name in cells else None
    if isinstance(value, str | bytes):
        if len(value) > MAX_JSON_CHARACTERS:
            raise BadRow(f"{name} has {len(value):,} characters, and the limit is {MAX_JSON_CHARACTERS:,}.")
        try:
            value = parse_json(value.strip() or "null")
        except ValueError as error:
            raise BadRow(f'{name} is not JSON ({error}): {value!r:.80}. Write it as {{"kind": …}}.') from error
    if value is None:
        return None
    if not isinstance(value, dict):
        raise BadRow(f'{name} is {value!r:.80}. It must be a JSON object: {{"kind": …}}.')
    return json.dumps({key: each for key, each in value.items() if each is not None}, sort_keys=True, default=str)


def _digest(row: Measurement) -> str:
    arrays = {**row.tensors, **({"truth": row.truth} if isinstance(row.truth, np.ndarray) else {})}
    shapes = {name: values.shape for name, values in arrays.items()}
    digest = hashlib.sha256(
        json.dumps([shapes, row.x_shape, row.operator, row.noise, row.fault], sort_keys=True).encode()
    )
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    digest.update(row.truth if isinstance(row.truth, bytes) else b"")
    return digest.hexdigest()
