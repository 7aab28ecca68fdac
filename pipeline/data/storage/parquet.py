"""Parquet, read a bounded number of bytes at a time."""

import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.data.storage.location import Location
from pipeline.errors import Refused

BATCH_BYTES = 32 * 2**20
MAX_BATCH_ROWS = 64
MAX_ROW_BYTES = 2**30
MAX_REPEATED_BYTES = 256 * 2**20

# Arrow reports most damage as OSError, as it does a fault of storage. Only the words tell them apart.
_DAMAGE = re.compile(
    r"thrift|header|corrupt|compress|codec|dictionary|malformed|invalid|schema|level|column|end of stream|encoding",
    re.IGNORECASE,
)
_STORAGE = re.compile(r"AWS Error|google::cloud|Azure Error|HDFS")


def is_parquet(name: str) -> bool:
    return name.lower().endswith((".parquet", ".parq", ".pq"))


@contextmanager
def _refusing_damage(file: Location) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, UnicodeDecodeError, OSError) as error:
        cause = " ".join(str(error).split())
        if isinstance(error, OSError) and (error.errno or _STORAGE.search(cause) or not _DAMAGE.search(cause)):
            raise
        raise Refused(
            f"{file} is truncated or is not Parquet ({cause:.300}). Write it again, or move it away."
        ) from error


def open_parquet(file: Location) -> pq.ParquetFile:
    stream = file.open()
    with _refusing_damage(file):
        # Unbuffered, a column of a row group is read whole, and that may be gigabytes.
        return pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)


def read_schema(file: Location) -> pa.Schema:
    with open_parquet(file) as reader:
        return reader.schema_arrow


def stamp(file: Location) -> int:
    """It changes when rows come, go or move, since the footer holds each row group's place, size and range."""
    with file.open() as stream:
        size = stream.size()
        return zlib.crc32(stream.read_at(min(size, 2**16), max(0, size - 2**16)), size % 2**32)


def null_count(file: Location, group: int, column: str) -> int | None:
    """How many values of a flat column are null in one row group, if the footer says."""
    with open_parquet(file) as reader:
        metadata = reader.metadata.row_group(group)
        for each in map(metadata.column, range(metadata.num_columns)):
            if each.path_in_schema == column and each.statistics is not None:
                return each.statistics.null_count
    return None


def group_bytes(group: pq.RowGroupMetaData) -> int:
    """About its size in memory. Repeated values take far less room in the file than there."""
    columns = (group.column(index) for index in range(group.num_columns))
    return sum(max(column.total_uncompressed_size, 4 * column.num_values) for column in columns)


def _repeatable_bytes(group: pq.RowGroupMetaData) -> int:
    """The most that a row can take by repeating bytes which are stored once, and which `group_bytes` counts once."""
    total = 0
    for column in map(group.column, range(group.num_columns)):
        longest = 0
        if "DELTA_BYTE_ARRAY" in column.encodings:
            longest = column.total_uncompressed_size
        elif column.has_dictionary_page and column.physical_type.endswith("BYTE_ARRAY"):
            saved = max(0, column.total_uncompressed_size - column.total_compressed_size)
            longest = max(0, column.data_page_offset - column.dictionary_page_offset) + saved
        total += longest * column.num_values // max(1, group.num_rows)
    return total


def _batch_rows(file: Location, group: pq.RowGroupMetaData, most: int = MAX_BATCH_ROWS) -> int:
    row_bytes = group_bytes(group) // max(1, group.num_rows)
    if row_bytes > MAX_ROW_BYTES:
        raise Refused(
            f"{file} has rows that expand to {row_bytes:,} bytes each, and the limit is {MAX_ROW_BYTES:,}. "
            "Cut them into parts, or move it away."
        )
    fitting = BATCH_BYTES // max(1, row_bytes), MAX_REPEATED_BYTES // max(1, _repeatable_bytes(group))
    return max(1, min(most, *fitting))


def check_row_sizes(file: Location, reader: pq.ParquetFile) -> None:
    """Refuse from the footer what `read_batches` would refuse on coming to it."""
    for group in range(reader.num_row_groups):
        _batch_rows(file, reader.metadata.row_group(group))


def read_batches(
    file: Location, group: int | None, columns: Sequence[str] | None = None, most: int = MAX_BATCH_ROWS
) -> Iterator[pa.RecordBatch]:
    """One row group, or all of them."""
    with open_parquet(file) as reader, _refusing_damage(file):
        for each in range(reader.num_row_groups) if group is None else [group]:
            rows = _batch_rows(file, reader.metadata.row_group(each), most)
            for batch in reader.iter_batches(rows, [each], columns, use_threads=False):
                # Text that is not UTF-8 would otherwise raise wherever it is first looked at.
                batch.validate(full=True)
                yield batch


def match_columns(file: Location, schema: pa.Schema, known: Iterable[str]) -> dict[str, str]:
    """The file's own spelling of each known column that it has. Letter case and outer spaces do not matter."""
    wanted = {name.casefold(): name for name in known}
    found: dict[str, str] = {}
    for spelling in schema.names:
        name = wanted.get(spelling.strip().casefold())
        if name in found:
            raise Refused(f'{file} has both the columns "{found[name]}" and "{spelling}". Rename one.')
        if name is not None:
            found[name] = spelling
    return found


def to_parquet(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    rows = max(1, min(1024, BATCH_BYTES * len(table) // max(1, table.nbytes)))
    pq.write_table(table, sink, row_group_size=rows, compression="zstd", use_dictionary=False)
    return sink.getvalue()
