"""How `restore` calibrates its bounds: once for each output, on rows with a truth, before any other row is solved."""

import hashlib
import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import pyarrow as pa

from pipeline.data.datasets.image_folder import without_outputs
from pipeline.data.datasets.measurements import Measurement, MeasurementSet, find_measurements, read_measurements
from pipeline.data.datasets.sources import Chunk
from pipeline.data.results.store import RowStore, id_key
from pipeline.data.storage.listing import list_input
from pipeline.data.storage.parquet import is_parquet
from pipeline.errors import BadRow, Refused
from pipeline.evaluation.findings import ResultStats
from pipeline.inference.engine.batching import Batching
from pipeline.inference.engine.pool import run_pool
from pipeline.inference.tasks.bounds import SCORE_COLUMNS, Bounding, Scoring
from pipeline.inference.tasks.problems import stated_damage, tensor_columns
from pipeline.inference.tasks.records import ResultRows
from pipeline.inference.tasks.restore_rows import RestoreRowsTask
from pipeline.inverse.calibration import Calibration, DamageKeys, Scope, damage_keys, scope_for, strata_of
from pipeline.runtime.cluster.connect import Cluster
from pipeline.runtime.console import ProgressBar, count, log
from pipeline.runtime.tracking.registry import Pinned
from pipeline.workflows.common.output_dir import Output
from pipeline.workflows.restore.config import RestoreConfig

MOST_ROWS = 2000
"""Of more, a sample is taken. It leaves the coverage a standard error of a few thousandths."""
SCORES = "_calibration"
"""The folder that holds the scores of an unfinished calibration."""
_NOTE = "calibration"
"""In the manifest: absent before a calibration begins, empty while it is unfinished, and then its record."""


Result = TypeVar("Result")


class _Chosen(NamedTuple):
    key: bytes
    """A hash of the id, by which a sample does not depend on the order of the rows."""
    digest: str
    chunk: Chunk
    place: int
    damage: DamageKeys


def _rows(found: MeasurementSet) -> Iterator[tuple[Chunk, int, Measurement]]:
    for chunk in (chunk for shard in found.shards for chunk in shard):
        yield from ((chunk, place, row) for place, row in enumerate(read_measurements(found.layout, chunk)))


class Calibrator:
    def __init__(self, config: RestoreConfig, task_of: Callable[[str], RestoreRowsTask], output: Output) -> None:
        """Choose the rows, and refuse if they are too few. `task_of` gives the job's task for a model's label."""
        assert config.calibration
        assert config.interval
        self._config, self._level, self._task_of, self._output = config, config.interval, task_of, output
        source = output.external(config.calibration, "calibration")
        listing = without_outputs(list_input(source, output.folder, "calibration"))
        if not listing.one_file and not any(map(is_parquet, listing.names)):
            raise Refused(f"calibration {source} holds no Parquet. scorepipe degrade makes measurements of images.")
        self._found = found = find_measurements(listing, tensor_columns(), None)
        self._faults, self._first_fault = 0, ""
        self._chosen = heapq.nsmallest(MOST_ROWS, self._usable(), key=lambda each: each.key)
        if not self._chosen and not self._faults:
            raise Refused(f"calibration {source} has no row with a truth. Give its rows a column truth, or x.")
        damages = [each.damage for each in self._chosen]
        groups = self._naming_faults(partial(strata_of, damages))
        self._scopes = [Scope.of([damages[place] for place in group]) for group in groups]
        self._chosen = [self._chosen[place] for group in groups for place in group]
        digest = hashlib.sha256(b"".join(each.key + each.digest.encode() for each in self._chosen)).hexdigest()
        self.identity = f"{len(self._chosen):,} rows with the digest {digest[:16]}"
        """It follows from the rows alone, so they may move."""
        self.seen_by_workers = {"calibration": found.layout.root / self._chosen[0].chunk.name}

    def _damage(self, row: Measurement) -> DamageKeys:
        return damage_keys(*stated_damage(row, self._config.operator, self._config.noise))

    def _usable(self) -> Iterator[_Chosen]:
        for chunk, place, row in _rows(self._found):
            try:
                if row.fault or row.truth is not None:
                    yield _Chosen(id_key(row.id), row.digest, chunk, place, self._damage(row))
            except BadRow as error:
                self._count_fault(f'{row.file}, id "{row.id}": {error}')

    def _count_fault(self, cause: str) -> None:
        self._faults, self._first_fault = self._faults + 1, self._first_fault or cause

    def _about_faults(self) -> str:
        return f"{count(self._faults, 'row')} of the calibration failed, such as {self._first_fault}"

    def _naming_faults(self, step: Callable[[], Result]) -> Result:
        try:
            return step()
        except Refused as error:
            raise Refused(f"{error} {self._about_faults()}") if self._faults else error from None

    def check_suits(self, measurements: MeasurementSet) -> None:
        """Refuse an input in which no row has the calibration's operator and noise."""
        mismatch = None
        for _, _, row in _rows(measurements):
            with suppress(BadRow):
                damage = self._damage(row)
                try:
                    scope_for(damage, self._scopes)
                except BadRow as error:
                    mismatch = mismatch or f'{row.file}, id "{row.id}": {error}'
                else:
                    return
        if mismatch:
            raise Refused(f"calibration suits no row of the input. {mismatch}")

    def calibrate(self, model: Pinned, cluster: Cluster, confirm: Callable[[], None]) -> None:
        """Within `Output.claimed`. A calibration that is stored is used, and one that was stopped goes on."""
        columns = {"id": self._found.layout.id_type, "status": pa.string(), "error": pa.string()}
        schema = pa.schema((columns | {"input_digest": pa.string()} | SCORE_COLUMNS).items())
        scores = RowStore(self._output.folder / SCORES, schema, "input_digest")
        if self._output.noted(_NOTE) is None:
            # They are of the other settings that this output had before any row succeeded.
            scores.clear()
            self._output.note(_NOTE, [])
        if not self._output.noted(_NOTE):
            scores.open(confirm)
            self._score(scores, model, cluster)
            self._output.note(_NOTE, self._from_scores(scores).record())
        self._calibration = Calibration.from_record(self._output.noted(_NOTE))
        if scores.folder.exists():
            scores.folder.remove()

    def _score(self, scores: RowStore, model: Pinned, cluster: Cluster) -> None:
        places = defaultdict(set)
        for each in self._chosen:
            places[each.chunk].add(each.place)
        plan = self._config.plan(cluster, most=len(self._chosen))
        batching = Batching.of(self._config.batch_size, plan, len(self._chosen), scores.stored)
        shards = ({chunk: places[chunk] for chunk in shard if chunk in places} for shard in self._found.shards)
        try:
            run_pool(
                [partial(batching.chosen_measurements, self._found.layout, shard) for shard in shards if shard],
                replace(self._task_of(model.label), results=ResultRows(model.label, "tensor"), intervals=Scoring()),
                scores.add,
                prior=model.prior,
                cluster=cluster,
                plan=plan,
                progress_bar=ProgressBar("Calibrating", len(self._chosen), "images"),
                stored=scores.stored,
            )
        finally:
            scores.flush()

    def _from_scores(self, scores: RowStore) -> Calibration:
        rows = {}
        for cells in scores.rows(scores.schema.names):
            if cells["status"] == "ok":
                rows[id_key(cells["id"])] = Scoring.read(cells)
            else:
                self._count_fault(cells["error"])
        ordered = [rows[key] for key in sorted(rows)]
        calibration = self._naming_faults(partial(Calibration.of, ordered, self._level))
        if self._faults:
            log(self._about_faults())
        return calibration

    def bounding(self) -> Bounding:
        return Bounding(self._calibration)

    def tell(self, findings: ResultStats, results: RowStore) -> None:
        """Add the calibration to a job's summary."""
        findings.tables[_NOTE] = self._calibration.record()
        for scope, _, scaling in self._calibration.strata:
            which = f" with {scope}" if len(self._calibration.strata) > 1 else ""
            findings.notes.append(
                f"  Calibrated on {count(scaling.rows, 'row')}{which}: on others like them, the bounds cover "
                f"{100 * self._level:g}% of the pixels, with a standard error of {scaling.standard_error:.1%}."
            )
        digests = {each.digest for each in self._chosen}
        if both := sum(row["input_digest"] in digests for row in results.rows(["input_digest"])):
            findings.notes.append(f"  The calibration has {both:,} of the input's rows, so their coverage is no test.")
