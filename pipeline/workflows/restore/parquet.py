"""What `restore` does for measurements in Parquet."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import filterfalse

import numpy as np
import pyarrow as pa

from pipeline.data.datasets.image_columns import has_image_column
from pipeline.data.datasets.measurements import (
    Layout,
    Measurement,
    MeasurementSet,
    find_measurements,
    ids_of,
    partitioned_ids,
)
from pipeline.data.datasets.sources import Chunk
from pipeline.data.datasets.tables import find_tables
from pipeline.data.images.codec import has_image_extension
from pipeline.data.results.backfill import backfill
from pipeline.data.results.manifest import RESULTS
from pipeline.data.results.schemas import result_schema, tensor_fields
from pipeline.data.results.stamps import Stamps
from pipeline.data.results.store import RowStore, Stored
from pipeline.data.storage.listing import Listing
from pipeline.data.storage.location import Location
from pipeline.data.storage.parquet import match_columns, read_schema
from pipeline.errors import Refused
from pipeline.evaluation.findings import ResultStats
from pipeline.evaluation.report.gallery import restore_sections
from pipeline.evaluation.report.render import Section
from pipeline.inference.engine.batching import Batching, Reader
from pipeline.inference.engine.worker import BatchTask, Record
from pipeline.inference.tasks.problems import build_problem, tensor_columns
from pipeline.inference.tasks.records import ResultRows
from pipeline.inference.tasks.repair_rows import RepairRowsTask
from pipeline.inference.tasks.restore_rows import RestoreRowsTask, as_image
from pipeline.inverse.plain import is_picture
from pipeline.inverse.repair import Repair
from pipeline.networks.prior import PriorConfig
from pipeline.runtime.console import log
from pipeline.units import ValueRange
from pipeline.workflows.common.moved_input import ONE_BY_ONE, Digests, digests_of
from pipeline.workflows.common.output_dir import Output
from pipeline.workflows.common.summary import SummaryNotes
from pipeline.workflows.restore.calibrator import Calibrator
from pipeline.workflows.restore.config import RestoreConfig
from pipeline.workflows.restore.pending import Pending

KEPT_PIXELS = 2**22
"""With `keep_draws`, a batch is full when its draws have this many pixels."""


def holds_measurements(listing: Listing) -> bool:
    """Parquet without a column y is something else if it holds images, or lies beside them as their catalogue."""
    files, images = find_tables(listing, needed=lambda file: _has_y(file, read_schema(file))).files, False
    for file in (listing.root / name for name in files):
        if _has_y(file, schema := read_schema(file)):
            return True
        images = images or has_image_column(file, schema)
    return bool(files) and not images and not any(map(has_image_extension, listing.names))


def _has_y(file: Location, schema: pa.Schema) -> bool:
    return bool(match_columns(file, schema, ["y"]))


class MeasurementInput:
    def __init__(self, config: RestoreConfig, listing: Listing, output: Output) -> None:
        if loose := sum(map(has_image_extension, listing.names)):
            log(f"The input holds measurements in Parquet, so its {loose:,} image files are not read.")
        self.config, self._found = config, find_measurements(listing, tensor_columns(), config.limit)
        check_settings(config, self._found)
        layout = self._found.layout
        self.count = self._found.count
        self._kept = _uncertainty_tensors(config, layout)
        schema = result_schema(layout.id_type, [*tensor_fields(self._kept), *layout.carried])
        self.store = RowStore(output.folder / RESULTS, schema, "input_digest")
        self.calibrator = Calibrator(config, partial(rows_task, config), output) if config.interval else None
        self.settings = {"calibration": self.calibrator.identity} if self.calibrator else {}
        self.damaged: dict[str, str] = {}
        self._listing, self._folder = listing, output.folder
        self.seen_by_workers = {"input": layout.root / self._found.shards[0][0].name}
        self.seen_by_workers |= self.calibrator.seen_by_workers if self.calibrator else {}

    def check(self) -> None:
        if self.calibrator:
            self.calibrator.check_suits(self._found)

    def prepare(self, card: PriorConfig) -> Pending:
        if self.count == self._found.total:
            self.store.forget_failures()
        for note in self._found.notes:
            log(note)
        backfill(self.store, self._found.partitioned, partial(partitioned_ids, self._found))
        stored, self._stamps = self.store.stored, Stamps(self._folder)
        self._shards = self._found.shards
        if not self.config.recheck:
            unchanged = {name for name, stamp in self._file_stamps() if self._stamps.has_table(stamp)}

            def is_done(chunk: Chunk) -> bool:
                return chunk.name in unchanged and all(map(stored.succeeded, ids_of(self._found.layout, chunk)))

            self._shards = [left for shard in self._shards if (left := list(filterfalse(is_done, shard)))]
        rows = sum(chunk.rows for shard in self._shards for chunk in shard)
        return Pending(rows, replace(stored, finished=stored.finished - (self.count - rows)))

    def _file_stamps(self) -> Iterator[tuple[str, str]]:
        return ((name, f"{name} {stamp}") for name, stamp in self._listing.files())

    def digests(self, stored: Stored) -> Digests:
        whole = find_measurements(self._listing, tensor_columns(), None)
        return digests_of([partial(ONE_BY_ONE.measurements, whole.layout, shard) for shard in whole.shards])

    def readers(self, batching: Batching) -> list[Reader]:
        if self.config.keep_draws:
            batching = replace(batching, pixels=min(batching.pixels, KEPT_PIXELS // self.config.samples))
        return [partial(batching.measurements, self._found.layout, shard) for shard in self._shards]

    def work(self, model: str) -> BatchTask:
        bounding = self.calibrator.bounding() if self.calibrator else None
        return with_repair(replace(rows_task(self.config, model), kept=self._kept, intervals=bounding), self.config)

    def keep(self, rows: Sequence[Record]) -> None:
        self.store.add(rows)

    def save_progress(self) -> None:
        self.store.flush()

    def finish(self) -> None:
        if self.count == self._found.total:
            self._stamps.replace_tables(stamp for _, stamp in self._file_stamps())

    def sections(self, findings: ResultStats) -> list[Section]:
        return restore_sections(self.store, findings, self._found, self._plain)

    def _plain(self, row: Measurement, units: ValueRange) -> np.ndarray | None:
        problem = build_problem(row, self.config.operator, self.config.noise, units=units)
        return None if is_picture(problem) else as_image(problem)

    def remarks(self, seconds: float, rows: int) -> SummaryNotes:
        left = self._found.total - self.count
        return SummaryNotes(left=left, seconds_left=seconds * left / rows if left and rows else None)


def _uncertainty_tensors(config: RestoreConfig, layout: Layout) -> tuple[str, ...]:
    """The tensors that only some outputs have. Their names are taken only where they are asked for."""
    carried, names = {name.strip().casefold() for name in layout.carried.names}, []
    bounded = config.interval is not None
    asked = {"spread": config.samples > 1, "draws": config.keep_draws} | {"lower": bounded, "upper": bounded}
    for name in (name for name in asked if asked[name]):
        if not (taken := sorted(carried & {name, f"{name}_shape"})):
            names.append(name)
        elif name == "spread":
            log(f'The input has a column "{taken[0]}", so the spread is kept only as a picture. For floats, rename it.')
        else:
            raise Refused(f'{layout.root} has a column "{taken[0]}", which is a name that results use. Rename it.')
    return tuple(names)


def rows_task(config: RestoreConfig, model: str) -> RestoreRowsTask:
    rows = ResultRows(model, "tensor" if config.format == "tensor" else "png")
    return RestoreRowsTask(
        config.solver,
        config.whole_operator(),
        config.noise,
        config.seed,
        rows,
        config.samples,
        config.strength,
        config.tile,
        config.label,
    )


def _asks_for_repair(config: RestoreConfig) -> bool:
    """Measurements state their noise, so it is estimated only for one who names `repair`, even as its default."""
    return ("repair" in config.model_fields_set or bool(config.keep_grain or config.estimators)) and not config.interval


def with_repair(task: RestoreRowsTask, config: RestoreConfig) -> RestoreRowsTask | RepairRowsTask:
    repair = Repair(config.repair, config.strength, config.keep_grain, config.estimators, config.unsure)
    return RepairRowsTask(task, repair) if _asks_for_repair(config) else task


def check_settings(config: RestoreConfig, measurements: MeasurementSet) -> None:
    """Refuse at once what would fail every row."""
    root, columns = measurements.layout.root, measurements.columns
    for key, column in (("masks", "mask"), ("kernel", "kernel")):
        if getattr(config, key):
            raise Refused(f"{key} is for an archive, but {root} holds measurements. Give them a column {column}.")
    for key in ("overrides", "names", "compression"):
        if getattr(config, key) != RestoreConfig.model_fields[key].default:
            raise Refused(f"{key} is for an archive, but {root} holds measurements. Leave it out.")
    if config.estimators and config.interval:
        raise Refused("interval is calibrated for damage that is stated. Leave out estimators.")
    if config.format not in ("png", "tensor"):
        raise Refused(f"format={config.format} is for an archive, but {root} holds measurements. Use png or tensor.")
    if config.noise is None and "noise" not in columns and not _asks_for_repair(config):
        raise Refused(
            f"noise is not set, and {root} has no column noise. Add noise.sigma=…, in y's units, or noise.kind=poisson."
        )
    if config.operator is not None and "operator" not in columns:
        for name in set(config.operator.needs()) - columns:
            raise Refused(
                f"operator.kind={config.operator.kind} needs the column {name}, which {root} lacks. "
                f"Add it, and {name}_shape."
            )
