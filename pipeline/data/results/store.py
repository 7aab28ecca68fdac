"""An output's rows: Parquet parts that hold one row for each id, however often a job is killed and run again."""

import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.data.results.schemas import check_version, to_table
from pipeline.data.storage.compact import find_key, hashed
from pipeline.data.storage.listing import files_below
from pipeline.data.storage.location import Location
from pipeline.data.storage.parquet import is_parquet, open_parquet, to_parquet
from pipeline.data.storage.prefetch import prefetched
from pipeline.errors import Refused

FLUSH_SECONDS = 5
FLUSH_BYTES = 64 * 2**20
PARTS_AT_ONCE = 8
"""A long job leaves many small parts, and an object store takes its time to answer for each."""
ID_BYTES, _DIGEST_BYTES, _PART_BYTES = 12, 8, 4
_RECORD_BYTES = ID_BYTES + _DIGEST_BYTES + _PART_BYTES

_Read = tuple[Location, pa.Schema, pa.Table]
"""A part, all its columns, and the values of some."""


def id_key(row_id: object) -> bytes:
    return hashed(row_id, ID_BYTES)


def digest_key(digest: str) -> bytes:
    return hashed(digest, _DIGEST_BYTES)


@dataclass(frozen=True)
class Stored:
    """The rows that earlier runs left, in 24 bytes each: hashes of the id and of the input, and the part's number."""

    records: np.ndarray
    finished: int
    """How many of them did not fail."""

    def has(self, row_id: object, digest: str) -> bool:
        """Whether this row succeeded, with this input."""
        return self.finished > 0 and find_key(self.records, id_key(row_id) + digest_key(digest)) is not None

    def succeeded(self, row_id: object) -> bool:
        """Whether this row succeeded, with any input."""
        return self.digest_of(row_id) is not None

    def digest_of(self, row_id: object) -> bytes | None:
        """The `digest_key` of the input with which this row succeeded."""
        key = (find_key(self.records, id_key(row_id)) or b"")[:_DIGEST_BYTES] if self.finished else b""
        return key if any(key) else None

    def part_of(self, row_id: object) -> int | None:
        rest = find_key(self.records, id_key(row_id))
        return None if rest is None else int.from_bytes(rest[_DIGEST_BYTES:])


@dataclass
class _Part:
    """Rows that are not on storage yet. Its name is fixed, so a write that is interrupted and repeated doubles none."""

    name: str = field(default_factory=lambda: f"part-{time.time_ns():020d}-{uuid.uuid4().hex[:8]}.parquet")
    since: float = field(default_factory=time.monotonic)
    tables: list[pa.Table] = field(default_factory=list)
    size: int = 0


class RowStore:
    """A folder of Parquet parts with one writer. A row that an earlier run wrote is replaced by a new one."""

    def __init__(self, folder: Location, schema: pa.Schema, digest_column: str) -> None:
        self.folder, self.schema, self._digest_column = folder, schema, digest_column
        self._waiting: _Part | None = None

    def has_results(self) -> bool:
        """Whether any row has succeeded."""
        return any(row.get("status") != "failed" for row in self.rows(["id", "status"]))

    def fingerprint(self) -> str:
        """It changes whenever a row comes or goes."""
        parts = sorted((name, size) for name, (size, _) in files_below(self.folder, stamped=True) if is_parquet(name))
        return hashed(parts, 16).hex()

    def peek(self) -> Stored:
        """What is stored, for a job that does not hold the folder yet."""
        self._index()
        return self.stored

    def open(self, confirm: Callable[[], None]) -> None:
        """Find what is there, before the first `add`. `confirm` raises once this is no longer the only writer."""
        self.confirm = confirm
        self._widen(self._index())
        ids = self.stored.records.view(np.uint8).reshape(-1, _RECORD_BYTES)[:, :ID_BYTES].view(f"S{ID_BYTES}")[:, 0]
        # Neither copy of an id can be trusted to be the later one, so it is done again.
        if twice := {each.ljust(ID_BYTES, b"\0") for each in ids[1:][ids[1:] == ids[:-1]]}:
            for part, _, table in self._read(["id"]):
                self._remove(part, [each for each in table["id"].to_pylist() if id_key(each) in twice])
            self._index()

    def _index(self) -> dict[pa.Schema, list[Location]]:
        self._parts: list[Location] = []
        self.stored = Stored(np.empty(0, f"S{_RECORD_BYTES}"), 0)
        records, finished, by_schema = bytearray(), 0, defaultdict(list)
        for part, schema, table in self._read(["id", self._digest_column, "status"]):
            if schema.field("id").type != self.schema.field("id").type:
                raise Refused(f"{part} has ids of another type than the input's. Choose another output.")
            number = len(self._parts).to_bytes(_PART_BYTES)
            self._parts.append(part)
            by_schema[schema.remove_metadata()].append(part)
            for row in _each_row(table):
                ok = row.get("status") != "failed"
                digest = digest_key(row[self._digest_column] or "") if ok else bytes(_DIGEST_BYTES)
                records += id_key(row["id"]) + digest + number
                finished += ok
        self.stored = Stored(np.frombuffer(records, f"S{_RECORD_BYTES}"), finished)
        self.stored.records.sort()
        return by_schema

    def _widen(self, by_schema: Mapping[pa.Schema, Sequence[Location]]) -> None:
        """A growing input may gain columns. Readers take a folder's columns from its first part, so all get them."""
        try:
            self.schema = pa.unify_schemas([self.schema, *by_schema], promote_options="permissive")
        except pa.ArrowException as error:
            raise Refused(
                f"{self.folder} has a column of another type than the input's ({error}). "
                "Give it its earlier type, or choose another output."
            ) from error
        for part in (
            part for schema, parts in by_schema.items() if _types(schema) != _types(self.schema) for part in parts
        ):
            with open_parquet(part) as reader:
                table = pa.concat_tables([self.schema.empty_table(), reader.read()], promote_options="permissive")
            self.confirm()
            part.write(to_parquet(table))

    def _all_parts(self) -> list[Location]:
        return [part for part in self.folder.children() if is_parquet(part.name) and not part.name.startswith(".")]

    def _read(self, columns: Sequence[str]) -> Iterator[_Read]:
        def read(part: Location) -> _Read:
            with open_parquet(part) as reader:
                check_version(part, reader.schema_arrow)
                present = [name for name in columns if name.partition(".")[0] in reader.schema_arrow.names]
                return part, reader.schema_arrow, reader.read(present, use_threads=False)

        return prefetched(self.folder, read, self._all_parts(), PARTS_AT_ONCE)

    def add(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Rows reach storage within `FLUSH_SECONDS`, as long as this is called now and then, if only with none."""
        if rows:
            table = to_table(rows, self.schema)
            self._waiting = self._waiting or _Part()
            self._waiting.tables.append(table)
            self._waiting.size += table.nbytes
        part = self._waiting
        if part and (time.monotonic() - part.since > FLUSH_SECONDS or part.size > FLUSH_BYTES):
            self.flush()

    def flush(self) -> None:
        if not (self._waiting and self._waiting.tables):
            return
        table = pa.concat_tables(self._waiting.tables)
        # The old rows go first. A crash in between leaves a row to do again, never a row twice.
        self.drop(table["id"].to_pylist())
        content = to_parquet(table)
        self.confirm()
        (self.folder / self._waiting.name).write(content)
        self._waiting = None

    def forget(self, ids: Sequence[object]) -> None:
        """Before the first `add`: have these rows done again."""
        if ids:
            self.drop(ids)
            self._index()

    def forget_failures(self) -> None:
        """Before a run over the whole input, which tries them again unless they have left it."""
        if len(self.stored.records) > self.stored.finished:
            self.forget([row["id"] for row in self.rows(["id", "status"]) if row["status"] == "failed"])

    def clear(self) -> None:
        for part in self._all_parts():
            part.remove()

    def drop(self, ids: Sequence[object]) -> None:
        """Remove what earlier runs wrote for these ids."""
        stale = defaultdict(list)
        for row_id in ids if self._parts else ():
            if (number := self.stored.part_of(row_id)) is not None:
                stale[self._parts[number]].append(row_id)
        for part, old in stale.items():
            self._remove(part, old)

    def _remove(self, part: Location, ids: Sequence[object]) -> None:
        # An interrupted flush may have removed the part already.
        if not ids or not part.exists():
            return
        with open_parquet(part) as reader:
            table = reader.read()
        kept = table.filter(pc.invert(pc.is_in(table["id"], pa.array(ids, table["id"].type))))
        self.confirm()
        if len(kept):
            part.write(to_parquet(kept))
        else:
            part.remove()

    def rows(self, columns: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Every stored row, with the name of its `part`."""
        for part, _, table in self._read(columns):
            yield from ({**row, "part": part.name} for row in _each_row(table))

    def fetch(self, part: str, row_id: object, columns: Sequence[str]) -> dict[str, Any]:
        with open_parquet(self.folder / part) as reader:
            for group in range(reader.num_row_groups):
                ids = reader.read_row_group(group, ["id"])["id"].to_pylist()
                if row_id in ids:
                    return reader.read_row_group(group, columns).slice(ids.index(row_id), 1).to_pylist()[0]
        raise KeyError(row_id)


def _each_row(table: pa.Table) -> Iterator[dict[str, Any]]:
    return (row for batch in table.to_batches(4096) for row in batch.to_pylist())


def _types(schema: pa.Schema) -> dict[str, pa.DataType]:
    return dict(zip(schema.names, schema.types, strict=True))
