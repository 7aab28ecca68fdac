"""Reading rows that are still to do, in batches. Readers run in Ray Data tasks, which start sooner without torch."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, TypeVar

from pipeline.data.datasets.measurements import Layout, Measurement, read_measurements
from pipeline.data.datasets.sources import Chunk, read_chunks
from pipeline.data.results.store import Stored, id_key
from pipeline.data.storage.location import Location
from pipeline.runtime.cluster.resources import Plan

MAX_WAITING_PIXELS = 2**24


class Skipped(NamedTuple):
    """Rows that an earlier run finished. A reader that is run again after a crash reports them again."""

    reader: object
    rows: int


class ReaderContext(NamedTuple):
    stored: Stored | None
    """The rows of earlier runs."""
    report: Callable[[Skipped], None]


Reader = Callable[[ReaderContext], Iterable[Sequence[Any]]]
"""Yields batches of rows. A row is anything with an `id`."""


class Row(Protocol):
    @property
    def id(self) -> str | int: ...
    @property
    def digest(self) -> str: ...
    @property
    def pixels(self) -> int: ...
    @property
    def batch_key(self) -> object: ...


R = TypeVar("R", bound=Row)


@dataclass(frozen=True)
class Draw:
    """One sample that `sample` is to generate."""

    id: int
    pixels: int
    digest: str = ""
    batch_key: None = None


@dataclass(frozen=True)
class EncodedImage:
    """A clean image, still encoded."""

    id: str
    content: bytes
    digest: str
    position: tuple[Chunk, int] | None = None
    """Its chunk and its row there, since the ids of a dataset may repeat."""
    batch_key: None = None

    @property
    def pixels(self) -> int:
        """The number of pixels, guessed from the file's size in bytes."""
        return len(self.content) // 2 + 1


def row_key(row: Row) -> bytes:
    """What tells a row from all others of one run."""
    return id_key(getattr(row, "position", None) or row.id)


@dataclass(frozen=True)
class Batching:
    rows: int
    pixels: int
    """A batch is full when it has this many pixels, or `rows` rows."""

    @classmethod
    def of(cls, batch_size: int | str, plan: Plan, total: int, stored: Stored | None = None) -> "Batching":
        """Choose the size of batches for a job, small enough that every worker gets one."""
        rows, pixels = (256, 2**19) if plan.gpu else (16, 2**14)
        if isinstance(batch_size, int):
            rows, pixels = batch_size, MAX_WAITING_PIXELS
        pending = total - stored.finished if stored and stored.finished < total else total
        return cls(min(rows, max(1, pending // plan.workers)), pixels)

    def of_rows_with(self, pixels: int) -> "Batching":
        """The batching for images that will all be resized to this many pixels."""
        return replace(self, rows=min(self.rows, max(1, self.pixels // pixels)), pixels=MAX_WAITING_PIXELS)

    def batches(self, rows: Iterable[R], context: ReaderContext) -> Iterator[list[R]]:
        """Group the unfinished rows into batches that share a `batch_key`, however they are mixed in the input."""
        waiting: dict[object, list[R]] = {}
        held, skipped = 0, Skipped(None, 0)
        for row in rows:
            if context.stored and context.stored.has(row.id, row.digest):
                skipped = Skipped(row.id, skipped.rows + 1)
                continue
            batch = waiting.setdefault(row.batch_key, [])
            batch.append(row)
            held += row.pixels
            full = len(batch) >= self.rows or sum(each.pixels for each in batch) >= self.pixels
            if full or held > MAX_WAITING_PIXELS or len(waiting) > self.rows * 16:
                ready = waiting.pop(row.batch_key if full else next(iter(waiting)))
                held -= sum(each.pixels for each in ready)
                yield ready
        context.report(skipped)
        yield from waiting.values()

    def measurements(
        self, layout: Layout, chunks: Sequence[Chunk], context: ReaderContext
    ) -> Iterator[list[Measurement]]:
        return self.batches((row for chunk in chunks for row in read_measurements(layout, chunk)), context)

    def chosen_measurements(
        self, layout: Layout, places: Mapping[Chunk, set[int]], context: ReaderContext
    ) -> Iterator[list[Measurement]]:
        rows = (row for chunk, only in places.items() for row in read_measurements(layout, chunk, only))
        return self.batches(rows, context)

    def draws(self, ids: range, pixels: int, context: ReaderContext) -> Iterator[list[Draw]]:
        return self.batches((Draw(each, pixels) for each in ids), context)

    def pictures(
        self, root: Location, chunks: Sequence[Chunk], by_path: bool, context: ReaderContext
    ) -> Iterator[list[EncodedImage]]:
        read = zip(chunks, read_chunks(root, chunks, by_path), strict=True)
        rows = (
            EncodedImage(each.id, each.content, hashlib.sha256(each.content).hexdigest(), (chunk, each.row))
            for chunk, entries in read
            for each in entries
        )
        return self.batches(rows, context)

    def chosen_pictures(
        self, root: Location, rows: Mapping[Chunk, set[tuple[int, int]]], context: ReaderContext
    ) -> Iterator[list[EncodedImage]]:
        """By row and checksum. Each is named by its digest, since a training set's ids may repeat."""
        read = zip(rows.values(), read_chunks(root, list(rows)), strict=True)
        entries = (each for chosen, chunk in read for each in chunk if (each.row, each.checksum) in chosen)
        digests = ((hashlib.sha256(each.content).hexdigest(), each.content) for each in entries)
        return self.batches((EncodedImage(digest, content, digest) for digest, content in digests), context)
