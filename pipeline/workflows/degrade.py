"""Turn clean images into measurements."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import islice

from pydantic import Field, PositiveInt

from pipeline.data.datasets.sources import ImageSource, find_images, paths_are_ids, read_chunk
from pipeline.data.images.codec import format_name
from pipeline.data.images.values import is_array, read_values
from pipeline.data.results.schemas import measurement_schema
from pipeline.data.results.store import RowStore
from pipeline.errors import BadRow, Refused
from pipeline.evaluation.findings import ResultStats
from pipeline.inference.engine.batching import Batching, Reader
from pipeline.inference.engine.pool import run_pool
from pipeline.inference.engine.worker import Record
from pipeline.inference.tasks.degrade import DegradeTask
from pipeline.inverse.assembly import implied_operator
from pipeline.inverse.noise import AnyNoise, Gaussian
from pipeline.inverse.operators import AnyOperator, Chain, Operator
from pipeline.runtime.cluster.resources import Device
from pipeline.runtime.console import ProgressBar, log
from pipeline.units import Range, ValueRange
from pipeline.workflows.common.config import IMAGES, BatchConfig, PathOrUri, started
from pipeline.workflows.common.moved_input import ONE_BY_ONE, digests_of, why_not_the_same
from pipeline.workflows.common.operator_files import KERNEL, digests, read_given
from pipeline.workflows.common.output_dir import Output
from pipeline.workflows.common.sizes import Size
from pipeline.workflows.common.summary import BatchSummary, headline

SHARD_ROWS = 1024
BATCH = 32
MOST_TRIED = 64
_REMEDIES = {
    "kernel": "Set operator.sigma or kernel=FILE, or use operator.kind=motion_blur.",
    "mask": "Set mask=FILE, or use operator.kind=random_mask or box_mask.",
}


class DegradeConfig(BatchConfig):
    input: PathOrUri = Field(description=IMAGES)
    output: PathOrUri = Field(description="The folder for the measurements' Parquet files.")
    operator: AnyOperator | None = Field(None, description="What is measured. By default, the image itself.")
    noise: AnyNoise = Field(Gaussian(sigma=0.05), description="What is added to it, in its own units.")
    mask: PathOrUri | None = Field(None, description="An image for operator.kind=mask: white where pixels are missing.")
    kernel: PathOrUri | None = Field(None, description=KERNEL)
    size: Size | None = Field(
        None, description="First resize and crop the centre, to this side, or to this height and width, as [16,24]."
    )
    range: Range | None = Field(
        None, description="As in train: read pictures as their stored numbers, and clip all values to this range."
    )
    limit: PositiveInt | None = Field(None, description="Only the first so many images.")
    device: Device = Field("cpu", description="This job runs no network, so by default it leaves the GPUs to others.")


def degrade(config: DegradeConfig) -> BatchSummary:
    """Turn clean images into measurements in Parquet, which `restore` can read."""
    began = time.monotonic()
    with started(config) as cluster:
        output = Output(config.output, "degrade")
        whole = find_images(output.read_from(config.input), output.folder)
        by_path, source = paths_are_ids(whole), whole.first(config.limit)
        given = {
            key: read_given(key, place) for key, place in (("kernel", config.kernel), ("mask", config.mask)) if place
        }
        units = ValueRange(*config.range) if config.range else None
        floats, operator = bool(units) or _starts_with_array(whole), config.operator or implied_operator(set(given))
        work = DegradeTask(operator, config.noise, given, config.size, config.seed, floats, units)
        _check_given(work.operator, set(given))
        plan = config.plan(cluster, most=1 + source.count // BATCH)
        store = RowStore(output.folder, measurement_schema(work.operator.stored().needs(), floats), "source_digest")
        settings = config.model_dump(mode="json", include={"operator", "noise", "size", "seed"})
        settings |= {"range": config.range and list(config.range), "truth": "floats"} if floats else {}

        def readers(batching: Batching, images: ImageSource) -> list[Reader]:
            return [partial(batching.pictures, images.root, shard, by_path) for shard in images.shards(SHARD_ROWS)]

        output.check(
            settings | digests(given),
            store.has_results,
            compare_input=lambda: why_not_the_same(store.peek(), digests_of(readers(ONE_BY_ONE, whole))),
        )
        cluster.start({"input": source.root / source.chunks[0].name}, {"output": output.folder}, config.plugins)
        for note in source.notes:
            log(note)
        findings = ResultStats()

        def keep(rows: Sequence[Record]) -> None:
            for row in rows:
                if "error" in row:
                    findings.fail(row["id"], row["error"])
            # A measurement of what the file held before would pass for one of this file.
            store.drop([row["id"] for row in rows if "error" in row])
            store.add([row for row in rows if "error" not in row])

        with output.claimed(config, cluster, store, tracked=False):
            progress_bar = ProgressBar("Degrading", source.count, "images")
            stats = run_pool(
                readers(Batching.of(BATCH, plan, source.count, store.stored), source),
                work,
                keep,
                prior=None,
                cluster=cluster,
                plan=plan,
                progress_bar=progress_bar,
                stored=store.stored,
            )
    ok, seconds = stats.new + stats.skipped - findings.failed, time.monotonic() - began
    return BatchSummary(
        output=str(output.folder),
        ok=ok,
        skipped=stats.skipped,
        failed=findings.failed,
        failures=tuple(sorted(findings.failures)),
        too_many_failed=not config.tolerates(findings.failed, ok + findings.failed),
        seconds=seconds,
        _text=[headline("Measured", "image", stats, ok, seconds), f"Measurements: {output.folder}"],
    )


def _starts_with_array(source: ImageSource) -> bool:
    """Whether the first image that can be read is no picture. A column holds either pictures or floats."""
    entries = (entry for chunk in source.chunks for entry in read_chunk(source.root, chunk))
    for entry in islice(entries, MOST_TRIED):
        if format_name(entry.content) not in (None, "TIFF"):
            return False
        if is_array(entry.content):
            return True
        with suppress(BadRow):
            return not read_values(entry.content).white
    return False


def _check_given(operator: Operator, given: set[str]) -> None:
    for key in given - set(operator.stored().needs()):
        raise Refused(f"{key} is set, but this {operator.kind} operator would not use it. Leave out one of the two.")
    for member in operator.operators if isinstance(operator, Chain) else (operator,):
        if type(member).draw is Operator.draw:
            for key in set(member.needs()) - given:
                raise Refused(
                    f"the operator {member.kind} needs a {key}. {_REMEDIES.get(key, 'Give it a draw method.')}"
                )
