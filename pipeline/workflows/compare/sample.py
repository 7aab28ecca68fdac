"""A seeded sample from all over an input, and what restores it in each trial."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from pipeline.data.datasets.image_folder import ImageFile, without_outputs
from pipeline.data.datasets.measurements import Measurement, MeasurementSet, find_measurements, read_measurements
from pipeline.data.storage.listing import list_input
from pipeline.data.storage.location import Location
from pipeline.inference.tasks.folder_reader import FolderReader
from pipeline.inference.tasks.problems import tensor_columns
from pipeline.inference.tasks.repair_rows import RepairRowsTask
from pipeline.inference.tasks.restore_image import ImageRestorer
from pipeline.inference.tasks.restore_rows import RestoreRowsTask
from pipeline.workflows.common.output_dir import Output
from pipeline.workflows.compare.config import CompareConfig, Trial
from pipeline.workflows.restore.folder import open_archive
from pipeline.workflows.restore.parquet import check_settings, holds_measurements, rows_task, with_repair
from pipeline.workflows.restore.restorers import restorer_of


class Sample(NamedTuple):
    rows: Sequence[ImageFile | Measurement]
    total: int
    """The rows of the whole input."""
    methods: Sequence[ImageRestorer] | Sequence[RestoreRowsTask | RepairRowsTask]
    """One for each trial."""
    originals: FolderReader | None
    seen_by_workers: Mapping[str, Location]


def places(total: int, wanted: int, seed: int) -> list[int]:
    """One from each of `wanted` equal stretches, so that no box of an archive is missed by chance."""
    count, random = min(total, wanted), np.random.default_rng(seed)
    return [int(random.integers(total * each // count, total * (each + 1) // count)) for each in range(count)]


def draw_sample(config: CompareConfig, trials: Sequence[Trial], output: Output) -> Sample:
    listing = without_outputs(list_input(output.read_from(config.input), output.folder, stamped=True))
    if holds_measurements(listing):
        found = find_measurements(listing, tensor_columns(), None)
        for trial in trials:
            check_settings(trial.config, found)
        configs = [trial.config.model_copy(update={"format": "tensor"}) for trial in trials]
        tasks = [with_repair(rows_task(each, ""), each) for each in configs]
        return Sample(
            _measurements(found, places(found.total, config.limit, config.seed)), found.total, tasks, None, {}
        )
    archive, restorers = open_archive(config, listing, output), [restorer_of(trial.config) for trial in trials]
    scans = [archive.scans[place] for place in places(len(archive.scans), config.limit, config.seed)]
    return Sample(scans, len(archive.scans), restorers, FolderReader(archive.root, archive.masks), archive.places())


def _measurements(found: MeasurementSet, wanted: Sequence[int]) -> list[Measurement]:
    chunks = [chunk for shard in found.shards for chunk in shard]
    starts, within = [0, *accumulate(chunk.rows for chunk in chunks)], defaultdict[int, set[int]](set)
    for place in wanted:
        number = bisect_right(starts, place) - 1
        within[number].add(place - starts[number])
    parts = ((chunks[number]._replace(rows=max(rows) + 1), rows) for number, rows in within.items())
    return [row for chunk, rows in parts for row in read_measurements(found.layout, chunk, rows)]
