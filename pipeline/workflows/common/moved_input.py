"""Telling an input that has moved from another one, by the checksums that the output has recorded."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from pipeline.data.results.store import Stored
from pipeline.inference.engine.batching import Batching, Reader, ReaderContext

COMPARED_ROWS = 32
ONE_BY_ONE = Batching(rows=1, pixels=1)

Digests = Iterable[tuple[str | int, str]]
"""The id and the checksum of an input's rows, read only as far as they are asked for."""


def digests_of(readers: Sequence[Reader]) -> Iterator[tuple[str | int, str]]:
    context = ReaderContext(None, lambda skipped: None)
    return ((row.id, row.digest) for reader in readers for batch in reader(context) for row in batch)


def why_not_the_same(stored: Stored, digests: Digests) -> str | None:
    """None if the input is the one that made these rows.

    Half of the compared rows must match. One is too few: two boxes that number their files alike may share a target.
    """
    namesakes = (stored.has(row_id, digest) for row_id, digest in digests if stored.succeeded(row_id))
    matches = list(islice(namesakes, COMPARED_ROWS))
    if not matches:
        return "which has none of the names that were done"
    if 2 * sum(matches) < len(matches):
        return f"where {matches.count(False)} of {len(matches)} compared names have other content"
    return None
