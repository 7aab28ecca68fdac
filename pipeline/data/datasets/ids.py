"""The ids of a set of measurements: their common type, and that none repeats. This takes 8 bytes for each."""

from array import array
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa

from pipeline.data.storage.location import Location
from pipeline.data.storage.parquet import read_batches
from pipeline.errors import Refused

_TEXTS = (pa.string(), pa.large_string(), pa.string_view())

IdColumns = Mapping[str, str | pa.Array]
"""Each file's own spelling of `id`, or the ids themselves if its folder's name gives them."""


def plain(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


def _read(root: Location, columns: IdColumns) -> Iterator[tuple[str, pa.DataType, list[str]]]:
    for name, column in columns.items():
        stored = (plain(batch.column(0)) for batch in read_batches(root / name, None, [column], most=8192))
        for ids in stored if isinstance(column, str) else [column]:
            if not (pa.types.is_integer(ids.type) or ids.type in _TEXTS):
                raise Refused(f"{root / name}: the column id is of type {ids.type}. Make it a string or an integer.")
            if ids.null_count:
                raise Refused(f"{root / name}: some rows have no id. Give each row one of its own.")
            yield name, ids.type, ids.cast(pa.large_string()).to_pylist()


def check_ids(root: Location, columns: IdColumns) -> pa.DataType:
    types, hashes = set(), array("q")
    for _, kind, ids in _read(root, columns):
        types.add(kind)
        hashes.extend(map(hash, ids))
    ordered = np.frombuffer(hashes, np.int64)
    ordered.sort()
    suspects = np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
    if len(suspects):
        _refuse_repeated(root, columns, suspects)
    if not all(pa.types.is_integer(each) for each in types) or (pa.uint64() in types and len(types) > 1):
        return pa.string()
    return pa.uint64() if types == {pa.uint64()} else pa.int64()


def _refuse_repeated(root: Location, columns: IdColumns, suspects: np.ndarray) -> None:
    """Compare the ids behind the first repeated hashes, and refuse the input if two are truly equal."""
    wanted, seen = set(suspects[:1000].tolist()), dict[str, str]()
    for name, _, ids in _read(root, columns):
        for row_id in (each for each in ids if hash(each) in wanted):
            if row_id in seen:
                files = " and ".join(dict.fromkeys([seen[row_id], name]))
                others = f", as are {len(suspects) - 1:,} others" if len(suspects) > 1 else ""
                raise Refused(
                    f'input {root}: the id "{row_id}" is duplicated in {files}{others}. Give each row an id of its own.'
                )
            seen[row_id] = name
