"""What a worker of `verify` does: it compares files with their recorded checksums."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pipeline.data.datasets.image_folder import ImageFile
from pipeline.data.storage.location import Location
from pipeline.inference.engine.batching import Batching, ReaderContext
from pipeline.inference.engine.worker import Record, WorkerContext
from pipeline.inference.tasks.folder_reader import FolderReader

_BYTES_A_PIXEL, _MOST_PIXELS = 2**10, 2**18
BATCHING = Batching(rows=64, pixels=_MOST_PIXELS)


class Check(NamedTuple):
    what: Literal["copy", "original"]
    file: ImageFile
    sha256: str
    owner: str
    """The id of its row."""
    content: bytes | None = None
    """Of a table's row."""
    digest: str = ""
    batch_key: None = None

    @property
    def id(self) -> str:
        return f"{self.what} {self.file.id}"

    @property
    def pixels(self) -> int:
        """Batches are counted in pixels, and a file is read a part at a time, so this only stands for its time."""
        return min(
            _MOST_PIXELS, (self.file.size if self.content is None else 2**4 * len(self.content)) // _BYTES_A_PIXEL + 1
        )


def read_checks(originals: FolderReader, checks: Iterable[Check], context: ReaderContext) -> Iterator[list[Check]]:
    """A table's rows come with their content, so they are put in its order."""
    ordered = sorted(
        checks,
        key=lambda check: (
            (check.file.row[0].name, check.file.row[0].first_row + check.file.row[1]) if check.file.row else ("", 0)
        ),
    )
    contents = originals.with_contents(check.file for check in ordered)
    rows = (check._replace(content=content) for check, (_, content) in zip(ordered, contents, strict=True))
    return BATCHING.batches(rows, context)


@dataclass(frozen=True)
class ChecksumTask:
    output: Location
    originals: Location

    def __call__(self, rows: Sequence[Check], context: WorkerContext) -> list[Record]:
        return [self._checked(row) for row in rows]

    def _checked(self, row: Check) -> Record:
        root = self.output if row.what == "copy" else self.originals
        try:
            found = (root / row.file.name).sha256() if row.content is None else hashlib.sha256(row.content).hexdigest()
        except FileNotFoundError:
            if not root.exists():
                raise
            return _record(row, "missing")
        except OSError as error:
            # On a disk, this may be one bad sector. From an object store it tells nothing of the file.
            if root.scheme:
                raise
            return self.failed(row, str(error))
        return _record(row, None if found == row.sha256 else "changed")

    def failed(self, row: Check, cause: str) -> Record:
        return _record(row, "unreadable")


def _record(row: Check, problem: str | None) -> Record:
    return {"what": row.what, "path": row.file.id, "problem": problem, "owner": row.owner}
