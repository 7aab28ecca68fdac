"""One pass over a dataset before training: its digest, its classes, its range, and which images can be read."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.data.datasets.image_columns import class_names
from pipeline.data.datasets.sources import Chunk, ImageSource, read_chunks
from pipeline.data.images.transforms import to_bytes, with_channels
from pipeline.data.images.values import Values, read_values
from pipeline.data.storage.location import Location
from pipeline.errors import BadRow, Refused
from pipeline.runtime.cluster.datasets import stream_values
from pipeline.runtime.cluster.events import EventQueue
from pipeline.runtime.console import ProgressBar
from pipeline.training.value_range import Survey
from pipeline.units import UNIT, ValueRange

SHARD_IMAGES = 2048
MAX_CLASSES = 100_000
_MOST_COLOURS = 4


class _Scanned(NamedTuple):
    first_chunk: int
    images: np.ndarray
    """Chunk, row, checksum, channels, height and width of each."""
    labels: list[str | int | None]
    content: bytes
    failures: list[tuple[str, str]]
    survey: Survey


@dataclass(frozen=True)
class DatasetIndex:
    """A few numbers for each readable image. The images stay on storage."""

    root: Location
    chunks: pa.Table
    chunk: np.ndarray
    row: np.ndarray
    checksum: np.ndarray
    """A checksum of each image's file, to notice when another has taken its place."""
    label: np.ndarray
    """An index into `classes`, or their count for an image that has none."""
    shapes: np.ndarray
    content: np.ndarray
    """The SHA-256 of its file, or of its pixels."""
    classes: tuple[str, ...]
    failures: list[tuple[str, str]]
    units: ValueRange = UNIT
    survey: Survey = field(default_factory=Survey)

    def __len__(self) -> int:
        return len(self.row)

    @cached_property
    def digest(self) -> str:
        labels = repr(self.classes).encode() + self.label.tobytes() if self.classes else b""
        return hashlib.sha256(self.content.tobytes() + labels).hexdigest()

    def keys(self) -> np.ndarray:
        """For each image, a number below 2⁶⁴ that follows from `content` alone."""
        return np.frombuffer(self.content.tobytes(), ">u8")[::4].astype(np.uint64)

    def where(self, chosen: np.ndarray, failures: bool = True) -> "DatasetIndex":
        columns = {
            name: getattr(self, name)[chosen] for name in ("chunk", "row", "checksum", "label", "shapes", "content")
        }
        return replace(self, **columns, failures=self.failures if failures else [])

    def check_channels(self, channels: int) -> None:
        """Only grey and RGB convert into each other."""
        own = self.shapes[:, 0]
        for odd in np.flatnonzero((own != channels) & ~(np.isin(own, (1, 3)) & (channels in (1, 3))))[:1]:
            raise Refused(
                f"{self.root / self.chunk_at(self.chunk[odd]).name} holds an image of the shape "
                f"{self.shapes[odd].tolist()}, but the prior's number of channels is {channels}. "
                "Give images that all have that many, channels first."
            )

    def notes(self) -> list[str]:
        """What the user may not expect of how these images were read."""
        notes, (channels, height, width) = self.survey.notes(self.units), self.shapes[0].tolist()
        if channels > max(_MOST_COLOURS, len(self)):
            notes.append(
                f"An array of {[channels, height, width]} is read as one image of {channels:,} channels. "
                f"If it is a stack of grey images, save it as .npy with the shape {[channels, 1, height, width]}."
            )
        return notes

    def chunk_at(self, index: int) -> Chunk:
        return Chunk(**self.chunks.slice(index, 1).to_pylist()[0])


def _identity(content: bytes, image: Values, units: ValueRange | None, by_pixels: bool) -> bytes:
    if not by_pixels:
        return content
    # A picture is known in 8 bits and with grey as three equal channels, so that converting its file changes nothing.
    picture = image.white and units in (None, UNIT)
    pixels = to_bytes(with_channels(image.array, 3)) if picture else image.array.astype(np.float32)
    return repr(pixels.shape).encode() + pixels.tobytes()


def _scan(
    root: Location, chunks: Sequence[Chunk], first_chunk: int, by_pixels: bool, units: ValueRange | None
) -> Iterator[_Scanned]:
    images, labels, content, failures, survey = [], [], bytearray(), [], Survey()
    for index, entries in enumerate(read_chunks(root, chunks), first_chunk):
        for entry in entries:
            try:
                image = read_values(entry.content, units or UNIT)
                if units:
                    image.check_scale(units)
            except BadRow as error:
                failures.append((entry.id, str(error)))
            else:
                images.append((index, entry.row, entry.checksum, *image.array.shape))
                labels.append(entry.label)
                survey = survey.plus(Survey.of(image, units))
                content += hashlib.sha256(_identity(entry.content, image, units, by_pixels)).digest()
    yield _Scanned(first_chunk, np.array(images, np.int32).reshape(-1, 6), labels, bytes(content), failures, survey)


def _scan_all(source: ImageSource, cores: int, by_pixels: bool, units: ValueRange | None) -> list[_Scanned]:
    readers, first = [], 0
    for shard in source.shards(min(SHARD_IMAGES, max(16, source.count // (2 * cores)))):
        readers.append(partial(_scan, source.root, shard, first, by_pixels, units))
        first += len(shard)
    scanned: list[_Scanned] = []
    with ProgressBar("Checking images", source.count, "images") as progress_bar:
        progress_bar.starting_workers()
        done = 0
        for part in stream_values(readers, cores, EventQueue()):
            scanned.append(part)
            progress_bar.update(done := done + len(part.images) + len(part.failures))
    return sorted(scanned, key=lambda part: part.first_chunk)


def index_dataset(
    source: ImageSource,
    conditional: bool,
    cores: int,
    known: tuple[str, ...] | None = None,
    by_pixels: bool = False,
    units: ValueRange | None = None,
) -> DatasetIndex:
    """`known` are the classes of a prior that is trained further. Without `units`, the range is measured."""
    scanned = _scan_all(source, cores, by_pixels, units)
    images = np.concatenate([part.images for part in scanned])
    failures = [failure for part in scanned for failure in part.failures]
    if not len(images):
        example = "{}: {}".format(*failures[0]) if failures else "Its rows are all failed results."
        raise Refused(f"input {source.root} holds no image that can be read. {example}")
    survey = reduce(Survey.plus, (part.survey for part in scanned))
    if units is None:
        units = survey.measured_range()
        if survey.pictures and survey.arrays:
            # How a picture is read, and whether an array fits, depends on the range.
            if units != UNIT:
                surveys = (part.survey for part in _scan_all(source, cores, False, units))
                units = reduce(Survey.plus, surveys).measured_range()
            return index_dataset(source, conditional, cores, known, by_pixels, units)
    labels = [label for part in scanned for label in part.labels]
    unlabelled = (), np.zeros(len(images), np.int32)
    classes, label = _classes(source, images[:, 0], labels, known) if conditional else unlabelled
    content = np.frombuffer(b"".join(part.content for part in scanned), "S32")
    chunks = pa.Table.from_pylist([chunk._asdict() for chunk in source.chunks])
    chunk, row, checksum = images[:, :3].T
    return DatasetIndex(
        source.root, chunks, chunk, row, checksum, label, images[:, 3:], content, classes, failures, units, survey
    )


def _name(label: str | int | None, names: Sequence[str]) -> str | int | None:
    return names[label] if isinstance(label, int) and 0 <= label < len(names) else label


def _classes(
    source: ImageSource, chunks: np.ndarray, labels: list[str | int | None], known: tuple[str, ...] | None
) -> tuple[tuple[str, ...], np.ndarray]:
    files = sorted({chunk.name for chunk in source.chunks if chunk.group is not None})
    lists = {name: own for name in files if (own := class_names(source.root / name))}
    names = next(iter(lists.values()), ())
    # Files that were exported apart may number their classes otherwise than the first.
    others = {name: own for name, own in lists.items() if own != names}
    labels = [
        _name(label, others.get(source.chunks[chunk].name, ())) for chunk, label in zip(chunks, labels, strict=True)
    ]
    # Hugging Face marks a missing label with -1.
    found = {label for label in labels if label not in (None, -1)}
    if not known and not 2 <= len(found) <= MAX_CLASSES:
        raise Refused(
            f"conditional is true, but the number of classes in {source.root} is {len(found):,}. It needs 2 to "
            f"{MAX_CLASSES:,}: a folder for each class, or a column `label`."
        )
    ordered = sorted(found, key=lambda label: (isinstance(label, str), label))
    name_of = {label: str(_name(label, names)) for label in ordered}
    classes = {name: index for index, name in enumerate(known or dict.fromkeys(name_of.values()))}
    for name in sorted(set(name_of.values()) - classes.keys()):
        raise Refused(
            f'{source.root} has the class "{name}", which the prior that is trained further does not know. '
            "Leave those images out, or train a new prior under another name."
        )
    indices = [classes[name_of[label]] if label in found else len(classes) for label in labels]
    return tuple(classes), np.array(indices, np.int32)
