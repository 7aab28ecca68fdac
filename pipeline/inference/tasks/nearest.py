"""For each of some images, the training image that differs least from it, pixel by pixel."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import ray

from pipeline.data.datasets.sources import Chunk, ImageSource, read_chunk, read_chunks
from pipeline.data.images.transforms import fit, to_bytes, with_channels
from pipeline.data.images.values import read_values
from pipeline.data.storage.location import Location
from pipeline.errors import BadRow, Refused
from pipeline.runtime.cluster.datasets import stream_values
from pipeline.runtime.cluster.events import EventQueue
from pipeline.runtime.console import ProgressBar
from pipeline.units import UNIT, ValueRange

MAX_SIDE = 64
"""Larger images are compared at this size."""
SHARD_ROWS, _AT_ONCE = 8192, 256


class Neighbour(NamedTuple):
    distance: float
    """The RMS difference, on [0, 1]."""
    id: str
    chunk: Chunk
    row: int


class Framing(NamedTuple):
    """How a prior's training saw its images."""

    channels: int
    size: tuple[int, int]
    units: ValueRange = UNIT

    def thumbnail(self, content: bytes) -> np.ndarray:
        image = read_values(content, self.units).on_unit(self.units)
        return thumbnail(fit(with_channels(image, self.channels), self.size))


def thumbnail(image: np.ndarray) -> np.ndarray:
    """In 8 bits, of an image on [0, 1] at the size of training."""
    scale = min(1, MAX_SIDE / max(image.shape[1:]))
    height, width = (max(1, round(scale * side)) for side in image.shape[1:])
    return to_bytes(fit(image, (height, width)))


def _search(
    root: Location, chunks: Sequence[Chunk], shared: "np.ndarray | ray.ObjectRef[np.ndarray]", framing: Framing
) -> Iterator[tuple[list[Neighbour], int, list[tuple[str, str]]]]:
    queries = shared if isinstance(shared, np.ndarray) else ray.get(shared)
    # Whole numbers in float64 add up exactly, so neither the order nor the workers change a result.
    flat, failures = queries.reshape(len(queries), -1).astype(np.float64), []
    norms, best = np.square(flat).sum(axis=1), list[Neighbour]()

    def candidates() -> Iterator[tuple[np.ndarray, str, Chunk, int]]:
        for chunk, entries in zip(chunks, read_chunks(root, chunks), strict=True):
            for entry in entries:
                try:
                    yield framing.thumbnail(entry.content).ravel(), entry.id, chunk, entry.row
                except BadRow as error:
                    failures.append((entry.id, str(error)))

    found = candidates()
    while batch := list(islice(found, _AT_ONCE)):
        others = np.array([each[0] for each in batch], np.float64)
        squares = norms[:, None] + np.square(others).sum(axis=1) - 2 * flat @ others.T
        distances = np.sqrt(squares.min(axis=1) / flat.shape[1]) / 255
        best = _nearer(
            best, [Neighbour(float(d), *batch[at][1:]) for d, at in zip(distances, squares.argmin(axis=1), strict=True)]
        )
    yield best, sum(chunk.rows for chunk in chunks), failures


def _nearer(one: list[Neighbour], other: list[Neighbour]) -> list[Neighbour]:
    return (
        [min(pair, key=lambda each: each[:2]) for pair in zip(one, other, strict=True)]
        if one and other
        else one or other
    )


def nearest(
    source: ImageSource, queries: np.ndarray, framing: Framing, cores: int | None
) -> tuple[list[Neighbour], list[tuple[str, str]]]:
    """For thumbnails (N, C, H, W). With them come the training images that cannot be read.

    Ray searches with so many `cores`, and without them, this process does.
    """
    shared, best, done = ray.put(queries) if cores else queries, list[Neighbour](), 0
    failures: list[tuple[str, str]] = []
    readers = [partial(_search, source.root, shard, shared, framing) for shard in source.shards(SHARD_ROWS)]
    with ProgressBar("Searching the training images", source.count, "images") as progress_bar:
        parts = stream_values(readers, cores, EventQueue()) if cores else (each for read in readers for each in read())
        for found, count, failed in parts:
            best, done = _nearer(best, found), done + count
            failures += failed
            progress_bar.update(done)
    if not best:
        raise Refused(f"training {source.root} holds no image that can be read. Give the prior's training images.")
    return best, sorted(failures)


def picture_of(root: Location, neighbour: Neighbour, framing: Framing) -> np.ndarray:
    entries = read_chunk(root, neighbour.chunk._replace(rows=neighbour.row + 1))
    return framing.thumbnail(next(each for each in entries if each.row == neighbour.row).content) / 255
