"""Reconstruct the images of an archive, or those of measurements."""

import time

from pipeline.data.datasets.image_folder import without_outputs
from pipeline.data.images.codec import has_image_extension
from pipeline.data.storage.listing import list_input
from pipeline.evaluation.findings import read_findings
from pipeline.inference.engine.batching import Batching
from pipeline.inference.engine.pool import run_pool
from pipeline.inference.engine.pool_job import RunStats
from pipeline.inverse.plan import PLAN_VERSION
from pipeline.inverse.solvers import Auto
from pipeline.runtime.console import ProgressBar
from pipeline.workflows.common.config import started
from pipeline.workflows.common.moved_input import why_not_the_same
from pipeline.workflows.common.output_dir import Output
from pipeline.workflows.common.own_units import check_suits_pictures, with_suitable_format
from pipeline.workflows.common.summary import BatchSummary, publish
from pipeline.workflows.restore.config import RestoreConfig
from pipeline.workflows.restore.folder import ArchiveInput
from pipeline.workflows.restore.inventory import INVENTORY
from pipeline.workflows.restore.parquet import MeasurementInput, holds_measurements

SHOWN = 12


def _source(config: RestoreConfig, output: Output) -> ArchiveInput | MeasurementInput:
    listing = without_outputs(list_input(output.read_from(config.input), output.folder, stamped=True))
    # Looking for measurements opens the files that have no extension, and those may be images.
    known_archive = not config.recheck and output.noted(INVENTORY) and any(map(has_image_extension, listing.names))
    if not known_archive and holds_measurements(listing):
        return MeasurementInput(config, listing, output)
    return ArchiveInput(config, listing, output)


def restore(config: RestoreConfig) -> BatchSummary:
    """Restore a folder of image files, or reconstruct measurements in Parquet. A rerun does what is left."""
    began = time.monotonic()
    with started(config) as cluster:
        output = Output(config.output, "restore")
        source = _source(config, output)
        plan, model = config.plan(cluster, most=source.count), output.pin(config.model)
        if isinstance(source, ArchiveInput):
            check_suits_pictures(config.model, model.prior.card)
        else:
            config = source.config = with_suitable_format(config, model.prior.card)
        store = source.store
        if config.label is not None:
            model.prior.class_index(config.label)  # Refuses a class that the prior lacks.
        output.check(
            config.result_settings() | source.settings,
            store.has_results,
            implied={"samples": 1},
            compare_input=lambda: why_not_the_same(stored := store.peek(), source.digests(stored)),
        )
        source.check()
        if isinstance(config.solver, Auto):
            output.check_plan_version(PLAN_VERSION)
        cluster.start(source.seen_by_workers, {"output": output.folder}, config.plugins)

        with output.claimed(config, cluster, store):
            calibrator = source.calibrator if isinstance(source, MeasurementInput) else None
            if calibrator:
                calibrator.calibrate(model, cluster, store.confirm)
            pending, stats = source.prepare(model.prior.card), RunStats()
            try:
                if pending.rows:
                    stats = run_pool(
                        source.readers(Batching.of(config.batch_size, plan, pending.rows, pending.stored)),
                        source.work(model.label),
                        source.keep,
                        prior=model.prior,
                        cluster=cluster,
                        plan=plan,
                        progress_bar=ProgressBar("Restoring", pending.rows, "images"),
                        stored=pending.stored,
                    )
            finally:
                source.save_progress()
            stats.skipped += source.count - pending.rows
            del pending
            source.finish()
            findings = read_findings(store, SHOWN, source.damaged)
            if calibrator:
                calibrator.tell(findings, store)
            # The full job may have more workers, and fewer cores for each.
            seconds = stats.core_seconds / config.plan(cluster).cores
            return publish(
                "restore",
                "Restored",
                config,
                output,
                findings,
                lambda: source.sections(findings),
                model=model.label,
                plan=plan,
                stats=stats,
                began=began,
                remarks=source.remarks(seconds, stats.new),
            )
