"""What a worker does with the files of an archive: it restores each page, and writes a file like the original."""

import hashlib
import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, starmap
from typing import Any

import numpy as np

from pipeline.data.datasets.image_folder import SPREAD, restored_stem
from pipeline.data.datasets.masks import with_masks
from pipeline.data.images.page import Page
from pipeline.data.images.writer import SUFFIXES, FileFormat, PageWithProvenance, encode_pages
from pipeline.data.results.manifest import IMAGES
from pipeline.data.results.std_map import spread_map
from pipeline.data.storage.location import Location
from pipeline.errors import BadRow
from pipeline.inference.engine.worker import OverlappingTask, Record, WorkerContext
from pipeline.inference.tasks.folder_reader import FolderReader, ScanRow
from pipeline.inference.tasks.records import ResultRows
from pipeline.inference.tasks.restore_image import ImageRestorer
from pipeline.inverse.solve import part_of
from pipeline.version import __version__

MAX_INLINE_BYTES = 1_000_000
LARGE_PIXELS = 2**25
_ONE_LARGE_PICTURE = threading.RLock()

MaskedPage = tuple[Page, np.ndarray | None]


def _one_ahead(pages: Iterator[MaskedPage]) -> Iterator[MaskedPage]:
    """Reading ahead frees the file's bytes before the last page is restored, and not after."""
    waiting = list(islice(pages, 2))
    while waiting:
        yield waiting.pop(0)
        waiting += islice(pages, 1)


@dataclass(frozen=True)
class RestoreFilesTask(OverlappingTask):
    originals: FolderReader
    output: Location
    restorer: ImageRestorer
    format: FileFormat
    results: ResultRows

    def __call__(self, rows: Sequence[ScanRow], context: WorkerContext) -> list[Record]:
        results = []
        for done, row in enumerate(rows):
            own = replace(context, on_progress=part_of(context.on_progress, done, len(rows)))
            content, mask, digest = self.originals.read(row.scan)
            row = replace(row, digest=digest)
            with ExitStack() as held:
                pages = _one_ahead(with_masks(content, mask, partial(self._admit, held)))
                del content, mask
                try:
                    results.append(self._restore(row, pages, own))
                except BadRow as error:
                    results.append(self.failed(row, str(error)))
        return results

    def _admit(self, held: ExitStack, height: int, width: int) -> None:
        """Before a page is decoded. A small file may hold a large picture, which then waits for any other to end."""
        self.restorer.check_size(height, width)
        if height * width > LARGE_PIXELS:
            held.enter_context(_ONE_LARGE_PICTURE)

    def _restore(self, row: ScanRow, pages: Iterator[MaskedPage], context: WorkerContext) -> Record:
        if row.scan.fault:
            raise BadRow(row.scan.fault)
        page_details: list[dict[str, Any]] = []
        spreads: list[PageWithProvenance] = []

        def restored(page: Page, observed: np.ndarray | None) -> PageWithProvenance:
            # Each page gets its own random stream. The first uses the file's id, as a file of one page does.
            name = f"{row.id}#{len(page_details)}" if page_details else row.id
            restored_image = context.compute(lambda: self.restorer(name, page.pixels, observed, context))
            page_details.append(
                restored_image.details | {"residual": restored_image.residual, "pixels": page.pixels[0].size}
            )
            if restored_image.spread is not None:
                picture, largest = spread_map(restored_image.spread)
                spreads.append(
                    PageWithProvenance(Page(picture), f"Standard deviation over the draws. White is {largest:.6g}.")
                )
                page_details[-1] |= {"samples": self.restorer.samples, "spread": {"max": largest}}
            return PageWithProvenance(page.showing(restored_image.pixels), self._record(restored_image.details))

        kind, file = encode_pages(starmap(restored, pages), self.format)
        stem = f"{IMAGES}/{restored_stem(row.id)}"
        path = self._write(stem, kind, file)
        if spreads:
            page_details[0]["spread"]["path"] = self._write(stem + SPREAD, *encode_pages(iter(spreads), "png"))
        details = page_details[0] | {
            "pages": len(page_details),
            "pixels": sum(each["pixels"] for each in page_details),
            "flags": sorted({flag for each in page_details for flag in each["flags"]}),
            "seed": self.restorer.seed,
            "bytes": len(file),
            "sha256": hashlib.sha256(file).hexdigest(),
        }
        image = {"bytes": file if len(file) <= MAX_INLINE_BYTES and len(page_details) == 1 else None, "path": path}
        residual = max(each.pop("residual") for each in page_details)
        details.pop("residual")
        return self.results.cells(row, details) | {"status": "ok", "image": image, "residual": residual}

    def _record(self, details: dict[str, Any]) -> str:
        restorer = self.restorer
        settings = {key: details[key] for key in ("solver", "operator", "noise", "flags")}
        settings |= {"strength": restorer.strength, "samples": restorer.samples, "seed": restorer.seed}
        record = json.dumps({"model": self.results.model, **settings})
        return f"Restored by scorepipe {__version__} with a diffusion prior, which can invent detail. {record}"

    def _write(self, stem: str, kind: FileFormat, content: bytes) -> str:
        path = stem + SUFFIXES[kind]
        (self.output / path).write(content)
        # A copy in another format was made of an earlier file of this name, and would be taken for this one's.
        for file in (self.output / (stem + suffix) for other, suffix in SUFFIXES.items() if other != kind):
            if file.is_file():
                file.discard()
        return path

    def failed(self, row: ScanRow, cause: str) -> Record:
        return self.results.failed(row, f"{row.id}: {cause}")
