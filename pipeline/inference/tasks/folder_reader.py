"""The files of an archive that are still to do. This runs in Ray Data tasks, which start sooner without torch."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from pipeline.data.datasets.image_folder import ImageFile
from pipeline.data.datasets.sources import read_chunk
from pipeline.data.images.codec import Unreadable, read_image
from pipeline.data.results.saved_masks import is_edited
from pipeline.data.storage.listing import files_below
from pipeline.data.storage.location import Location
from pipeline.inference.engine.batching import Batching, ReaderContext


@dataclass(frozen=True)
class ScanRow:
    """A worker reads a file itself, so no large one waits in Ray's object store. A table's row brings its `content`."""

    scan: ImageFile
    digest: str
    pixels: int
    """The number of pixels, guessed from the file's size in bytes."""
    content: bytes | None = None
    batch_key: None = None

    @property
    def id(self) -> str:
        return self.scan.id


class Original(NamedTuple):
    content: bytes
    mask: bytes | None
    sidecar: bytes | None
    sha256: str
    """Of the content."""
    digest: str
    """Of all that its copy depends on, besides the job's settings."""


@dataclass(frozen=True)
class FolderReader:
    root: Location
    masks: Location | None
    sidecars_count: bool = True
    """Whether a digest covers the sidecar. It does not in outputs that were begun before sidecars were read."""
    saved_masks: Location | None = None

    def read(self, scan: ImageFile, content: bytes | None = None) -> Original:
        if content is None:
            content = next(self.with_contents([scan]))[1] if scan.row else _content(self.root / scan.name)
        assert content is not None
        mask = _content(self.masks / scan.mask) if self.masks and scan.mask else None
        if self.saved_masks and scan.saved_mask:
            with suppress(FileNotFoundError):
                saved = read_image(self.saved_masks / scan.saved_mask)
                mask = saved if is_edited(saved, scan.saved_mask) else None
        sidecar = _content(self.root / scan.sidecar) if scan.sidecar else None
        digest = hashlib.sha256(content)
        sha256 = digest.hexdigest()
        for part in (mask, sidecar if self.sidecars_count else None, scan.overrides.encode() or None):
            digest.update(b"" if part is None else hashlib.sha256(part).digest())
        return Original(content, mask, sidecar, sha256, digest.hexdigest())

    def with_contents(self, scans: Iterable[ImageFile]) -> Iterator[tuple[ImageFile, bytes | None]]:
        """The content comes with those that are rows of a table. They must be in its order."""
        for chunk, group in groupby(scans, lambda scan: scan.row and scan.row[0]):
            entries = read_chunk(self.root, chunk) if chunk else iter(())
            for scan in group:
                own = (entry.content for entry in entries if scan.row and entry.row == scan.row[1])
                yield scan, next(own, Unreadable("its table changed while the job ran")) if chunk else None

    def pending(
        self, batching: Batching, scans: Iterable[ImageFile], context: ReaderContext
    ) -> Iterator[list[ScanRow]]:
        def row(scan: ImageFile, content: bytes | None) -> ScanRow:
            known = context.stored and not (scan.fault or scan.suspect) and context.stored.succeeded(scan.id)
            size = scan.size if content is None else len(content)
            return ScanRow(scan, self.read(scan, content).digest if known else "", size // 2 + 1, content)

        return batching.batches((row(*each) for each in self.with_contents(scans)), context)


def _content(file: Location) -> bytes:
    """A file that is gone fails alone. Where its whole folder is empty, the fault is the storage's."""
    try:
        return read_image(file)
    except FileNotFoundError:
        if next(files_below(file.parent), None) is None:
            raise
        return Unreadable("the file was removed while the job ran")
