"""Generate images from a prior."""

import time
from functools import partial
from typing import Literal

import pyarrow as pa
from pydantic import Field, PositiveInt

from pipeline.data.images.transforms import sides
from pipeline.data.results.manifest import RESULTS
from pipeline.data.results.schemas import result_schema
from pipeline.data.results.store import RowStore
from pipeline.diffusion.guidance import AnyLikelihood
from pipeline.diffusion.samplers import Ancestral, AnySampler
from pipeline.errors import Refused
from pipeline.evaluation.findings import read_findings
from pipeline.evaluation.report.gallery import sample_sections
from pipeline.inference.engine.batching import Batching
from pipeline.inference.engine.pool import run_pool
from pipeline.inference.tasks.records import Format, ResultRows
from pipeline.inference.tasks.sample import SampleTask
from pipeline.networks.prior import Prior
from pipeline.runtime.console import ProgressBar
from pipeline.workflows.common.config import MODEL, BatchConfig, PathOrUri, started
from pipeline.workflows.common.output_dir import Output
from pipeline.workflows.common.own_units import with_suitable_format
from pipeline.workflows.common.sizes import Size
from pipeline.workflows.common.summary import BatchSummary, publish

SHOWN = 64
SHARD_ROWS = 65_536


class SampleConfig(BatchConfig):
    model: PathOrUri = Field(description=MODEL)
    output: PathOrUri = Field(description="The folder for results/, summary.json and report.html.")
    count: int = Field(16, ge=1, le=10**8, description="How many images. A later run with more adds the rest.")
    sampler: AnySampler = Field(Ancestral(), description="How noise becomes an image.")
    label: str | None = Field(None, coerce_numbers_to_str=True, description="The class to draw. By default, any.")
    guidance: float = Field(1.0, ge=0, le=100, description="Classifier-free guidance. Above 1, it stresses the label.")
    likelihood: AnyLikelihood | None = Field(
        None, description="A plugin's likelihood, whose score is added to the prior's."
    )
    clip: bool = Field(True, description="Keep each step's estimate of the image within the prior's range.")
    size: Size | None = Field(None, description="The side, or height and width, as [16,24]. By default, the prior's.")
    format: Format = Field(
        "png",
        description="png fills the column image. tensor fills x with unclamped floats, "
        "and is the default for a prior with a range of its own.",
    )
    batch_size: PositiveInt | Literal["auto"] = Field("auto", description="Images that a worker draws at once.")


def sample(config: SampleConfig) -> BatchSummary:
    """Generate images from a prior. A rerun with a larger `count` adds the rest."""
    began = time.monotonic()
    with started(config) as cluster:
        output = Output(config.output, "sample")
        plan = config.plan(cluster, most=config.count)
        plan = plan.exact() if config.sampler.kind == "adaptive" else plan
        model = output.pin(config.model)
        config = with_suitable_format(config, model.prior.card)
        label, index = _class(config, model.prior)
        size = model.prior.card.size if config.size is None else sides(config.size)
        store = RowStore(
            output.folder / RESULTS, result_schema(pa.int64(), [pa.field("label", pa.string())]), "input_digest"
        )
        settings = config.model_dump(
            mode="json", include={"sampler", "guidance", "likelihood", "clip", "format", "seed"}
        )
        output.check(settings | {"label": label, "size": size}, store.has_results)
        cluster.start({}, {"output": output.folder}, config.plugins)

        with output.claimed(config, cluster, store):
            batching, ids = Batching.of(config.batch_size, plan, config.count, store.stored), range(config.count)
            readers = [
                partial(batching.draws, ids[at : at + SHARD_ROWS], size[0] * size[1]) for at in ids[::SHARD_ROWS]
            ]
            rows = ResultRows(model.label, config.format)
            work = SampleTask(
                config.sampler, size, label, index, config.guidance, config.likelihood, config.clip, config.seed, rows
            )
            progress_bar = ProgressBar("Sampling", config.count, "images")
            stats = run_pool(
                readers,
                work,
                store.add,
                prior=model.prior,
                cluster=cluster,
                plan=plan,
                progress_bar=progress_bar,
                stored=store.stored,
            )
            store.flush()
            findings = read_findings(store, SHOWN)
            return publish(
                "sample",
                "Sampled",
                config,
                output,
                findings,
                lambda: sample_sections(store, findings),
                model=model.label,
                plan=plan,
                stats=stats,
                began=began,
            )


def _class(config: SampleConfig, prior: Prior) -> tuple[str | None, int | None]:
    """Its name and its index. With a likelihood, a prior without classes passes the index on to that."""
    if config.guidance != 1 and (config.label is None or not prior.card.classes):
        raise Refused(
            f"guidance is {config.guidance}, which needs a label and a prior with classes. Add them, or leave it out."
        )
    if config.label is None:
        return None, None
    if config.likelihood is not None and not prior.card.classes and config.label.isdecimal():
        return config.label, int(config.label)
    index = prior.class_index(config.label)
    return prior.card.classes[index], index
