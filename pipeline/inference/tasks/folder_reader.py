"""The files of an archive that are still to do. This runs in Ray Data tasks, which start sooner without torch."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from pipeline.data.datasets.image_folder import ImageFile
from pipeline.data.images.codec import Unreadable, read_image
from pipeline.data.storage.location import Location, files_below
from pipeline.inference.engine.batching import Batching, ReaderContext


@dataclass(frozen=True)
class ScanRow:
    """A worker reads the file itself, so no large one waits in Ray's object store."""

    scan: ImageFile
    digest: str
    pixels: int
    """The number of pixels, guessed from the file's size in bytes."""
    batch_key: None = None

    @property
    def id(self) -> str:
        return self.scan.id


@dataclass(frozen=True)
class FolderReader:
    root: Location
    masks: Location | None

    def read(self, scan: ImageFile) -> tuple[bytes, bytes | None, str]:
        """The file, its mask, and their digest."""
        content = _content(self.root / scan.name)
        mask = _content(self.masks / scan.mask) if self.masks and scan.mask else None
        digest = hashlib.sha256(content)
        digest.update(b"" if mask is None else hashlib.sha256(mask).digest())
        return content, mask, digest.hexdigest()

    def pending(
        self, batching: Batching, scans: Sequence[ImageFile], context: ReaderContext
    ) -> Iterator[list[ScanRow]]:
        stored = context.stored

        def row(scan: ImageFile) -> ScanRow:
            known = stored and not scan.fault and stored.part_of(scan.id) is not None
            size = 0
            # The worker meets any fault again, and tells the file's from the storage's.
            with suppress(OSError), (self.root / scan.name).open() as file:
                size = file.size()
            return ScanRow(scan, self.read(scan)[2] if known else "", size // 2 + 1)

        return batching.batches(map(row, scans), context)


def _content(file: Location) -> bytes:
    """A file that is gone fails alone. Where its whole folder is empty, the fault is the storage's."""
    try:
        return read_image(file)
    except FileNotFoundError:
        if not files_below(file.parent):
            raise
        return Unreadable("the file was removed while the job ran")
