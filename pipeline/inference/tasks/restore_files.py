"""What a worker does with the files of an archive: it restores each page, and writes a file like the original."""

import hashlib
import json
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, starmap
from typing import Any

import numpy as np

from pipeline.data.datasets.masks import with_masks
from pipeline.data.images.page import Page
from pipeline.data.images.writer import Origin, PageWithProvenance
from pipeline.data.results.saved_masks import MASKS, FoundMask, save_mask
from pipeline.data.results.stamps import stamp_of
from pipeline.data.results.std_map import spread_map
from pipeline.errors import BadRow
from pipeline.evaluation.account import account, of_pages, repaired_kinds
from pipeline.evaluation.review.previews import amount_changed, over_own_white
from pipeline.inference.engine.worker import OverlappingTask, Record, WorkerContext
from pipeline.inference.tasks.copy_writer import CopyWriter, Source
from pipeline.inference.tasks.folder_reader import FolderReader, ScanRow
from pipeline.inference.tasks.records import ResultRows
from pipeline.inference.tasks.restore_image import ImageRestorer
from pipeline.inverse.solve import part_of
from pipeline.inverse.windows import LARGE_PIXELS, release_freed_memory
from pipeline.version import __version__

MAX_INLINE_BYTES = 1_000_000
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
    restorers: Mapping[str, ImageRestorer]
    """By `ImageFile.overrides`."""
    copies: CopyWriter
    results: ResultRows

    def __call__(self, rows: Sequence[ScanRow], context: WorkerContext) -> list[Record]:
        results = []
        for done, row in enumerate(rows):
            own = replace(context, on_progress=part_of(context.on_progress, done, len(rows)))
            content, mask, sidecar, sha256, digest = self.originals.read(row.scan, row.content)
            row, restorer = replace(row, digest=digest), self.restorers[row.scan.overrides]
            source = self.copies.source(
                Origin(row.id, sha256, sidecar),
                content,
                bool(row.scan.overrides) and restorer.does_nothing() and not mask,
            )
            masked = mask is not None
            with ExitStack() as held:
                admit, edited = partial(self._admit, restorer, held), masked and bool(row.scan.saved_mask)
                pages = _one_ahead(with_masks(content, mask, admit, edited))
                del content, mask
                try:
                    results.append(self._restore(row, source, pages, masked, restorer, own))
                except BadRow as error:
                    results.append(self.failed(row, str(error)))
        return results

    def _admit(self, restorer: ImageRestorer, held: ExitStack, height: int, width: int) -> None:
        """Before a page is decoded. A small file may hold a large picture, which then waits for any other to end."""
        if max(height * width, restorer.check_size(height, width)) > LARGE_PIXELS:
            held.enter_context(_ONE_LARGE_PICTURE)

    def _restore(
        self,
        row: ScanRow,
        source: Source,
        pages: Iterator[MaskedPage],
        masked: bool,
        restorer: ImageRestorer,
        context: WorkerContext,
    ) -> Record:
        if row.scan.fault:
            raise BadRow(row.scan.fault)
        page_details: list[dict[str, Any]] = []
        spreads: list[np.ndarray] = []
        pictures: dict[str, bytes] = {}
        found = FoundMask() if "dust" in restorer.repair and not masked else None

        def restored(page: Page, observed: np.ndarray | None) -> PageWithProvenance:
            # Each page gets its own random stream. The first uses the file's id, as a file of one page does.
            name = f"{row.id}#{len(page_details)}" if page_details else row.id
            own = replace(context, on_progress=part_of(context.on_progress, len(page_details), page.pages_in_file))
            result = context.compute(lambda: restorer(name, page.pixels, observed, own, page, masked))
            if found:
                found.add(result.observed, *page.pixels.shape[1:])
            after, (height, width) = page.showing(result.pixels), result.pixels.shape[1:]
            details = result.details | {"residual": result.residual, "pixels": page.pixels[0].size}
            changed = amount_changed(page.pixels, result.pixels) * over_own_white(details)
            details |= {"changed": changed, "size": [width, height]}
            if not page_details:
                files, details["previews"] = self.copies.previews(source, page, after, result.observed)
                pictures.update(files)
                if height * width > LARGE_PIXELS:
                    # The previews' pixels would stay in the heap while the copy is encoded.
                    release_freed_memory()
            if result.spread is not None:
                spreads.append(result.spread)
                details |= {"samples": restorer.samples, "spread": {"max": spread_map(result.spread)[1]}}
            page_details.append(details)
            return PageWithProvenance(after, self._record(restorer, result.details))

        copy = self.copies.encoded(source, starmap(restored, pages))
        path, set_aside = self.copies.write(row.scan, source, copy, pictures)
        edited = masked and row.scan.saved_mask
        mask = {"path": f"{MASKS}/{edited}", "edited": True} if edited else None
        if (found or row.scan.earlier is not None) and (saved := save_mask(self.copies.output, row.id, found)):
            mask = {"path": saved}
        if spreads:
            page_details[0]["spread"] |= self.copies.write_spread(row.scan, spreads)
        details = page_details[0] | {
            "pages": len(page_details),
            "pixels": sum(each["pixels"] for each in page_details),
            "changed": max(each["changed"] for each in page_details),
            "flags": sorted({flag for each in page_details for flag in each["flags"]}),
            **(of_pages(page_details) if len(page_details) > 1 else {}),
            **({"mask": mask} if mask else {}),
            "seed": restorer.seed,
            "bytes": len(copy.content),
            "sha256": hashlib.sha256(copy.content).hexdigest(),
            "original": {"sha256": source.origin.sha256, "linked": source.linked},
            **({"left_out": copy.left_out} if copy.left_out else {}),
            **({"overrides": json.loads(row.scan.overrides)} if row.scan.overrides else {}),
        }
        inline = len(copy.content) <= MAX_INLINE_BYTES and len(page_details) == 1
        image = {"bytes": copy.content if inline else None, "path": path}
        residual = max(each.pop("residual") for each in page_details)
        details.pop("residual")
        cells = {
            "status": "ok",
            "image": image,
            "residual": residual,
            "stamp": stamp_of(row.scan),
            "set_aside": set_aside,
        }
        return self.results.cells(row, details) | cells

    def _record(self, restorer: ImageRestorer, details: dict[str, Any]) -> str:
        settings = {key: details[key] for key in ("solver", "operator", "noise", "flags")}
        settings |= {key: details[key] for key in ("grain_kept",) if key in details}
        settings |= {"repaired": repaired} if (repaired := repaired_kinds(details)) else {}
        if found := details.get("found"):
            settings["account"] = account(details)
            # The prior has no part in undoing fading, and these curves can be inverted.
            settings |= {"fading_curves": found["fading"]["curves"]} if "curves" in found.get("fading", {}) else {}
        settings |= {"strength": restorer.strength, "samples": restorer.samples, "seed": restorer.seed}
        record = json.dumps({"model": self.results.model, **settings})
        return f"Restored by scorepipe {__version__} with a diffusion prior, which can invent detail. {record}"

    def failed(self, row: ScanRow, cause: str) -> Record:
        return self.results.failed(row, f"{row.id}: {cause}")
