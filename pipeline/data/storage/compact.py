"""Collections that let a driver hold millions of files: a few bytes for each, where Python objects take hundreds.

What is pickled here is only ever read by the job that pickled it.
"""

import hashlib
import heapq
import pickle
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

BLOCK = 512
SORTED_AT_ONCE = 64 * BLOCK


def _compressed(items: list[Any]) -> bytes:
    return zlib.compress(pickle.dumps(items), 1)


def _expanded(block: bytes) -> list[Any]:
    return pickle.loads(zlib.decompress(block))


class Packed(Sequence[T]):
    """A list in compressed blocks. It is quick to go through, and slow to index."""

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._blocks: list[bytes] = []
        self._tail: list[T] = []
        for item in items:
            self.append(item)

    def append(self, item: T) -> None:
        self._tail.append(item)
        if len(self._tail) == BLOCK:
            self._blocks.append(_compressed(self._tail))
            self._tail = []

    def __len__(self) -> int:
        return BLOCK * len(self._blocks) + len(self._tail)

    def __iter__(self) -> Iterator[T]:
        for block in self._blocks:
            yield from _expanded(block)
        yield from self._tail

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Packed(islice(self, *index.indices(len(self))))
        block, place = divmod(range(len(self))[index], BLOCK)
        return (_expanded(self._blocks[block]) if block < len(self._blocks) else self._tail)[place]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def shards(self) -> Iterator["Packed[T]"]:
        """Its blocks, each as a list of its own that is still compressed."""
        for block in self._blocks:
            shard = Packed[T]()
            shard._blocks = [block]
            yield shard
        if self._tail:
            yield Packed(self._tail)


def sorted_on_disk(items: Iterable[T], key: Callable[[T], Any] = lambda item: item) -> Iterator[T]:
    """Like `sorted`. Many items are sorted in runs, which wait in a temporary file until they are merged."""
    items = iter(items)
    run = sorted(islice(items, SORTED_AT_ONCE), key=key)
    if len(run) < SORTED_AT_ONCE:
        yield from run
        return
    with tempfile.TemporaryFile() as file:

        def read(places: list[tuple[int, int]]) -> Iterator[T]:
            for start, length in places:
                file.seek(start)
                yield from _expanded(file.read(length))

        runs = []
        while run:
            blocks = (_compressed(run[start : start + BLOCK // 4]) for start in range(0, len(run), BLOCK // 4))
            runs.append(read([(file.tell(), file.write(block)) for block in blocks]))
            run = sorted(islice(items, SORTED_AT_ONCE), key=key)
        yield from heapq.merge(*runs, key=key)


def hashed(text: object, length: int) -> bytes:
    return hashlib.blake2b(str(text).encode(errors="surrogatepass"), digest_size=length).digest()


def find_key(records: np.ndarray, key: bytes) -> bytes | None:
    """What follows `key` in the one of these sorted byte strings that starts with it."""
    index = records.searchsorted(np.array(key, records.dtype))
    record = records[index : index + 1].tobytes()
    return record[len(key) :] if record.startswith(key) else None


class NumberByName:
    """A whole number of 64 bits for each name, in 18 bytes. Only a hash of the name is kept."""

    _KEY, _NUMBER = 10, 8

    def __init__(self, pairs: Iterable[tuple[str, int]]) -> None:
        records = bytearray()
        for name, number in pairs:
            records += hashed(name, self._KEY) + number.to_bytes(self._NUMBER, signed=True)
        self._records = np.frombuffer(records, f"S{self._KEY + self._NUMBER}")
        self._records.sort()

    def __len__(self) -> int:
        return len(self._records)

    def get(self, name: str) -> int | None:
        found = find_key(self._records, hashed(name, self._KEY)) if len(self) else None
        return None if found is None else int.from_bytes(found, signed=True)
