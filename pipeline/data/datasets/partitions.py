"""What becomes of the columns that a file of measurements keeps in its folders' names."""

from collections.abc import Collection

import pyarrow.parquet as pq

from pipeline.data.datasets.tables import Partition

RENAMED = "partition_"
FROM_FOLDERS = ("id", "operator", "noise")
"""The columns of the measurement format that a folder's name can stand in for."""


def place_partition(partition: Partition, reader: pq.ParquetFile, reserved: Collection[str]) -> Partition:
    """The values, by the columns that they fill. `reserved` are the names that mean something to us.

    A file's own column comes first. A value whose name is taken is carried as partition_NAME, unless the file
    repeats it.
    """
    own = {name.strip().casefold(): name for name in reader.schema_arrow.names}
    taken = own.keys() | {name.casefold() for name in reserved}
    placed: dict[str, str | None] = {}
    for name, value in partition.items():
        key = name.strip().casefold()
        if key in own and _holds_only(reader, own[key], value):
            continue
        # Folders such as noise=low name an experiment. Only a JSON object is a setting.
        if key in FROM_FOLDERS and key not in own and (key == "id" or value is None or value.startswith("{")):
            placed[key] = value
            continue
        column = name
        while column.strip().casefold() in taken:
            column = RENAMED + column
        placed[column] = value
        taken.add(column.strip().casefold())
    return placed


def _holds_only(reader: pq.ParquetFile, name: str, value: str | None) -> bool:
    """Whether the footer shows that every row has this value."""
    index = next((index for index, each in enumerate(reader.schema) if each.path == name), None)
    if index is None:
        return False
    for group in map(reader.metadata.row_group, range(reader.num_row_groups)):
        known = group.column(index).statistics
        if known is None or known.null_count != (group.num_rows if value is None else 0):
            return False
        if value is not None and not (known.has_min_max and _text(known.min) == _text(known.max) == value):
            return False
    return True


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
