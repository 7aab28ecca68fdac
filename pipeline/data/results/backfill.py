"""Giving stored rows a carried column that they were stored without, so that they need not be done again."""

from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.data.results.store import ID_BYTES, RowStore, id_key
from pipeline.data.storage.compact import find_key
from pipeline.data.storage.parquet import open_parquet, to_parquet

_NUMBER_BYTES = 4

Cells = Mapping[str, pa.Scalar]


def backfill(
    store: RowStore, columns: Collection[str], groups: Callable[[], Iterable[tuple[Cells, Iterable[object]]]]
) -> None:
    """Fill the nulls in these columns of an open store. `groups` gives values, each with the ids that have them.

    A part keeps its name and its ids, so the store's index stays true.
    """
    # The name of a row's part hides a column that is called so.
    rows = store.rows(["id", *columns]) if columns else ()
    parts = {row["part"] for row in rows if any(name == "part" or row.get(name) is None for name in columns)}
    if not parts:
        return
    values: list[Cells] = []
    packed = bytearray()
    for cells, ids in groups():
        for row_id in ids:
            packed += id_key(row_id) + len(values).to_bytes(_NUMBER_BYTES)
        values.append(cells)
    records = np.frombuffer(packed, f"S{ID_BYTES + _NUMBER_BYTES}")
    records.sort()
    for part in (store.folder / name for name in sorted(parts)):
        with open_parquet(part) as reader:
            before = reader.read(["id", *columns])
            numbers = (find_key(records, id_key(row_id)) for row_id in before["id"].to_pylist())
            known = [{} if number is None else values[int.from_bytes(number)] for number in numbers]
            filled = {name: _filled(before[name], [cells.get(name) for cells in known]) for name in columns}
            if all(column.null_count == before[name].null_count for name, column in filled.items()):
                continue
            table = reader.read()
        for name, column in filled.items():
            table = table.set_column(table.schema.get_field_index(name), name, column)
        store.confirm()
        part.write(to_parquet(table))


def _filled(column: pa.ChunkedArray, cells: list[pa.Scalar | None]) -> pa.ChunkedArray:
    return pc.coalesce(column, pa.array([None if each is None else each.as_py() for each in cells], column.type))
