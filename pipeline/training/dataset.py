"""The images of each training step. They follow from the seed, the data and the step, so a run resumes mid-epoch."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray.data import Dataset

from pipeline.data.datasets.sources import read_chunks
from pipeline.data.images.transforms import fit, to_bytes, to_floats, with_channels
from pipeline.data.images.values import read_values
from pipeline.errors import Stopped
from pipeline.runtime.cluster.datasets import stream, stream_values
from pipeline.runtime.cluster.events import EventQueue
from pipeline.training.augmentation import NO_AUGMENTATION, Augmentation
from pipeline.training.batch import Batch, rank_range
from pipeline.training.dataset_index import DatasetIndex
from pipeline.training.order import MIXED_CHUNKS, ExampleOrder
from pipeline.units import UNIT

BLOCK_BYTES = 64 * 2**20
MAX_BLOCK_EXAMPLES = 8192
MAX_KEPT_BYTES = 192 * 2**20
MAX_PATCHES = 16
_MANY_READS, _FEW_CLASSES = 16, 32


@dataclass(frozen=True)
class TrainDataset:
    index: DatasetIndex
    shape: tuple[int, int, int]
    patches: bool
    seed: int
    decoded: "ray.ObjectRef[np.ndarray] | None" = None
    """Every example, if they are few enough to keep."""
    sectioned: bool = True
    """Whether a large dataset is shuffled in sections. A run that was begun without them goes on without."""
    augmentation: Augmentation = NO_AUGMENTATION

    @property
    def dtype(self) -> np.dtype:
        """Eight-bit pictures travel as bytes. Anything else travels as floats on [0, 1], and is never rounded."""
        return np.dtype(np.float32 if self.index.survey.deep or self.index.units != UNIT else np.uint8)

    @property
    def example_bytes(self) -> int:
        return int(np.prod(self.shape)) * self.dtype.itemsize

    @property
    def block_examples(self) -> int:
        return max(1, min(MAX_BLOCK_EXAMPLES, BLOCK_BYTES // self.example_bytes))

    @property
    def repeats(self) -> int:
        """Examples cut from each image in an epoch. Decoding a photograph costs far more than cutting a patch."""
        area = np.median(self.index.shapes[:, 1:].prod(axis=1))
        return int(np.clip(area // (self.shape[1] * self.shape[2]), 1, MAX_PATCHES)) if self.patches else 1

    @cached_property
    def order(self) -> ExampleOrder:
        images = self.index
        return ExampleOrder(
            images.chunk, len(images.chunks), self.repeats, self.block_examples, self.seed, self.sectioned
        )

    def notes(self) -> list[str]:
        """Advice for the user, if the dataset's layout wastes reading or defeats the shuffle."""
        notes, stored, sizes = [], self.index, np.bincount(self.index.chunk)
        mixed = min(len(stored), max(MIXED_CHUNKS * int(sizes.max()), self.block_examples))
        if self.decoded is None and (reads := mixed // self.block_examples) >= _MANY_READS:
            notes.append(
                f"With row groups of {sizes.max():,} images, each image is read about {reads:,} times in an epoch. "
                "Write the Parquet with row_group_size=100."
            )
        kinds = len(np.unique(np.stack([stored.chunk, stored.label]), axis=1).T) if stored.classes else 0
        met = round(kinds * mixed / len(stored))
        if kinds < len(stored) / 2 and met < min(len(stored.classes) / 2, _FEW_CLASSES):
            notes.append(
                f"The images are stored class by class, so a batch draws on about {met} classes. "
                "Shuffle them when you write the shards."
            )
        return notes

    def examples(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Images (N, C, H, W) and labels at these places in the endless sequence of epochs."""
        images, corners = self.order.at(positions)
        pixels = self._read(images, corners) if self.decoded is None else ray.get(self.decoded)[images]
        if self.augmentation != NO_AUGMENTATION:
            changed = map(self.augmentation.changed, to_floats(pixels), _generators(corners, "change"))
            pixels = self._held(np.stack(list(changed)))
        return pixels, self.index.label[images]

    def kept_if_small(self, examples: int, cores: int) -> "TrainDataset":
        """For a run of so many examples. Decoding a small dataset in every epoch would take time from training."""
        count = len(self.index)
        if self.patches or examples < 2 * count or count * self.example_bytes > MAX_KEPT_BYTES:
            return self
        shared, decoded = self._shared(), np.empty((count, *self.shape), self.dtype)
        spans = np.array_split(np.arange(count), min(count, max(cores, count // MAX_BLOCK_EXAMPLES)))
        for span, pixels in stream_values([partial(_decoded, shared, span) for span in spans], cores, EventQueue()):
            decoded[span] = pixels
        return replace(self, decoded=ray.put(decoded))

    def _shared(self) -> "ray.ObjectRef[TrainDataset]":
        # Ray maps only contiguous arrays from its object store. It would copy any other for each block.
        columns: dict[str, Any] = {
            name: np.ascontiguousarray(values)
            for name, values in vars(self.index).items()
            if isinstance(values, np.ndarray)
        }
        columns["content"] = np.empty(0)
        shared = replace(self, index=replace(self.index, **columns, failures=[]))
        # With its order, whose arrays each reader then maps from the object store, and need not work out again.
        vars(shared)["order"] = self.order
        return ray.put(shared)

    def _read(self, images: np.ndarray, corners: np.ndarray) -> np.ndarray:
        wanted: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for place, image in enumerate(images):
            wanted[int(self.index.chunk[image])][int(self.index.row[image])].append(place)
        cut = np.empty((len(images), *self.shape), self.dtype)
        chunks = [self.index.chunk_at(index)._replace(rows=max(rows) + 1) for index, rows in wanted.items()]
        for rows, chunk, entries in zip(wanted.values(), chunks, read_chunks(self.index.root, chunks), strict=True):
            for entry in entries:
                if places := rows.pop(entry.row, None):
                    # A changed file could now be a held-out image, or belong to another class.
                    if entry.checksum != self.index.checksum[images[places[0]]]:
                        raise Stopped(f"{entry.id} changed during training. Run the job again.")
                    cut[places] = self._cut(entry.content, corners[places])
            if rows:
                raise Stopped(f"{chunk.name} changed during training. Run the job again.")
        return cut

    def _cut(self, content: bytes, corners: np.ndarray) -> np.ndarray:
        units, size = self.index.units, self.shape[1:]
        image = with_channels(read_values(content, units).on_unit(units), self.shape[0])
        if not self.patches or image.shape[1] < size[0] or image.shape[2] < size[1]:
            return self._held(fit(image, size))
        pairs = zip(corners, _generators(corners, "scale"), strict=True)
        return self._held(np.stack([self.augmentation.patch(image, size, *pair) for pair in pairs]))

    def _held(self, images: np.ndarray) -> np.ndarray:
        return to_bytes(images) if self.dtype == np.uint8 else images.clip(0, 1).astype(self.dtype, copy=False)

    def blocks(self, steps: range, batch_size: int, ranks: int, readers: int) -> Dataset:
        """A row for each step and worker. Blocks take turns by rank, as Ray Train deals them out."""
        shared = self._shared()
        length = max(1, self.block_examples * ranks // batch_size)
        spans = [steps[start : start + length] for start in range(0, len(steps), length)]
        return stream(
            [partial(_block, shared, span, batch_size, rank, ranks) for span in spans for rank in range(ranks)], readers
        )


def _generators(corners: np.ndarray, purpose: str) -> Iterator[np.random.Generator]:
    """One for each example. The two random numbers that the order gives it serve as its seed."""
    return (np.random.default_rng([*corner.view(np.uint64), *purpose.encode()]) for corner in corners)


def _decoded(shared: "ray.ObjectRef[TrainDataset]", images: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    yield images, ray.get(shared)._read(images, np.zeros((len(images), 2)))


def _block(
    shared: "ray.ObjectRef[TrainDataset]", steps: range, batch_size: int, rank: int, ranks: int
) -> Iterator[pa.Table]:
    own = np.arange(batch_size)[rank_range(batch_size, rank, ranks)]
    images, labels = ray.get(shared).examples(((np.array(steps)[:, None] - 1) * batch_size + own).ravel())
    columns = {"images": images, "labels": labels.astype(np.int64)}
    cells = {name: [part.tobytes() for part in np.split(each, len(steps))] for name, each in columns.items()}
    yield pa.table(
        {"step": list(steps), "rank": [rank] * len(steps), "dtype": [images.dtype.name] * len(steps), **cells}
    )


def unpack_batches(block: pa.Table, shape: tuple[int, int, int]) -> Iterator[Batch]:
    columns = block.select(["step", "rank", "dtype", "images", "labels"]).columns
    for step, rank, dtype, images, labels in zip(*columns, strict=True):
        pixels = np.frombuffer(images.as_buffer(), dtype.as_py()).reshape(-1, *shape)
        yield Batch(step.as_py(), rank.as_py(), pixels.copy(), np.frombuffer(labels.as_buffer(), np.int64).copy())
