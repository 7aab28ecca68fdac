"""What a worker of `compare` does: it restores one row with one combination of settings, and times that."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from pipeline.data.datasets.image_folder import ImageFile
from pipeline.data.datasets.masks import with_masks
from pipeline.data.datasets.measurements import Measurement
from pipeline.data.images.metadata import Metadata
from pipeline.data.images.page import Page
from pipeline.data.images.writer import PageWithProvenance, encode_copy
from pipeline.data.storage.location import Location
from pipeline.errors import BadRow
from pipeline.evaluation.report.render import as_picture
from pipeline.evaluation.review.detail import telling_part
from pipeline.evaluation.review.previews import amount_changed, over_own_white
from pipeline.inference.engine.batching import ReaderContext
from pipeline.inference.engine.worker import Record, WorkerContext
from pipeline.inference.tasks.folder_reader import FolderReader
from pipeline.inference.tasks.problems import build_problem
from pipeline.inference.tasks.repair_rows import RepairRowsTask
from pipeline.inference.tasks.restore_image import ImageRestorer
from pipeline.inference.tasks.restore_rows import RestoreRowsTask, as_image
from pipeline.inverse.repair import NO_NOISE

PICTURES = "pictures"
_LONG_SECONDS = 20
"""Starting up is a small part of a row that takes so long, so it is not timed again."""
BEFORE, TRUTH = "before", "truth"


def picture_path(place: int, column: int | str) -> str:
    return f"{PICTURES}/{place + 1}-{column + 1 if isinstance(column, int) else column}.png"


class TrialRow(NamedTuple):
    trial: int
    place: int
    """In the sample."""
    source: ImageFile | Measurement
    digest: str = ""
    batch_key: None = None

    @property
    def id(self) -> str:
        return f"{self.trial} {self.place}"

    @property
    def pixels(self) -> int:
        return self.source.pixels if isinstance(self.source, Measurement) else self.source.size // 2 + 1


def each_alone(rows: Sequence[TrialRow], context: ReaderContext) -> Iterator[list[TrialRow]]:
    return ([row] for row in rows)


class _Outcome(NamedTuple):
    pages: dict[int | str, Page]
    """By column."""
    values: dict[str, Any]


@dataclass(frozen=True)
class TrialTask:
    output: Location
    methods: Mapping[int, ImageRestorer | RestoreRowsTask | RepairRowsTask]
    """By trial."""
    originals: FolderReader | None = None
    _warm: set[int] = field(default_factory=set)

    def __call__(self, rows: Sequence[TrialRow], context: WorkerContext) -> list[Record]:
        return [self._tried(row, context) for row in rows]

    def _tried(self, row: TrialRow, context: WorkerContext) -> Record:
        # The first row pays for imports, and on a GPU for choosing each trial's kernels. A long job does so only once.
        first = (key := row.trial if context.device.type == "cuda" else 0) not in self._warm
        self._warm.add(key)
        for _ in range(1 + first):
            began = time.perf_counter()
            pages, values = self._outcome(row, context)
            result = _png(pages[row.trial])
            if (seconds := time.perf_counter() - began) > _LONG_SECONDS:
                break
        core_seconds = seconds * torch.get_num_threads()
        if (before := pages.get(BEFORE)) and self.originals:
            down, across = telling_part(before.pixels, pages[row.trial].pixels)
            height, width = pages[row.trial].pixels.shape[1:]
            centre = [
                (each.start + min(each.stop, side)) / 2 / side for each, side in ((across, width), (down, height))
            ]
            values |= {
                "centre": centre,
                "changed": values["gain"] * amount_changed(before.pixels, pages[row.trial].pixels),
            }
        for column, page in pages.items():
            if not (file := self.output / picture_path(row.place, column)).exists():
                file.write(result if column == row.trial else _png(page))
        shown = {
            "size": pages[row.trial].pixels.shape[:0:-1],
            "references": [each for each in pages if each != row.trial],
        }
        return {"trial": row.trial, "place": row.place, "error": None, "core_seconds": core_seconds, **shown, **values}

    def _outcome(self, row: TrialRow, context: WorkerContext) -> _Outcome:
        method = self.methods[row.trial]
        if not isinstance(method, ImageRestorer) and isinstance(row.source, Measurement):
            return _of_measurement(row.trial, row.source, method, context)
        assert isinstance(method, ImageRestorer)
        assert isinstance(row.source, ImageFile)
        assert self.originals
        if row.source.fault:
            raise BadRow(row.source.fault)
        original, outcomes = self.originals.read(row.source), list[_Outcome]()
        # Every page is restored for its time, and the first is shown.
        for number, (page, observed) in enumerate(with_masks(original.content, original.mask, method.check_size)):
            name = f"{row.source.id}#{number}" if number else row.source.id
            result = method(name, page.pixels, observed, context, page, original.mask is not None)
            pages: dict[int | str, Page] = {BEFORE: page, row.trial: page.showing(result.pixels)}
            outcomes = outcomes or [
                _Outcome(pages, {"flags": result.details["flags"], "gain": over_own_white(result.details)})
            ]
        return outcomes[0]

    def failed(self, row: TrialRow, cause: str) -> Record:
        return {"trial": row.trial, "place": row.place, "error": cause}


def _of_measurement(
    trial: int, row: Measurement, method: RestoreRowsTask | RepairRowsTask, context: WorkerContext
) -> _Outcome:
    (record,), task = method([row], context), method.task if isinstance(method, RepairRowsTask) else method
    if record["status"] == "failed":
        raise BadRow(record["error"].removeprefix(f'{row.file}, id "{row.id}": '))
    units = context.prior.card.units
    problem = build_problem(row, task.operator, task.noise or NO_NOISE, units=units)
    x, truth = units.to_unit(np.reshape(record["x"], record["x_shape"])), row.true_image(problem.x_shape, units)
    arrays = {BEFORE: as_image(problem), trial: x, TRUTH: None if truth is None else units.to_unit(truth)}
    pages: Any = {column: Page(as_picture(each).clip(0, 1)) for column, each in arrays.items() if each is not None}
    return _Outcome(pages, {name: record.get(name) for name in ("psnr", "ssim", "residual")})


def _png(page: Page) -> bytes:
    """In 8 bits and in its own colours, as a browser shows it."""
    colours = Metadata(
        icc=page.metadata.icc,
        cicp=page.metadata.cicp,
        chunks=tuple(each for each in page.metadata.chunks if each[0] != b"pHYs"),
    )
    return encode_copy(iter([PageWithProvenance(Page(page.pixels, metadata=colours), "A trial.")]), "png").content
