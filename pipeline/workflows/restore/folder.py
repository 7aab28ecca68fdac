"""What `restore` does for a folder of image files."""

import json
import statistics
from collections.abc import Sequence
from functools import partial

import pyarrow as pa
import torch

from pipeline.data.datasets.image_folder import find_archive, without_outputs
from pipeline.data.images.codec import pixel_count
from pipeline.data.results.copies import lost_copies
from pipeline.data.results.manifest import IMAGES
from pipeline.data.results.schemas import result_schema
from pipeline.data.results.store import RowStore, Stored
from pipeline.data.storage.location import Listing, list_input
from pipeline.errors import BadRow, Refused
from pipeline.evaluation.findings import ResultStats
from pipeline.evaluation.report.before_after import archive_sections
from pipeline.evaluation.report.render import Section
from pipeline.inference.engine.batching import Batching, Reader
from pipeline.inference.engine.worker import BatchTask, Record
from pipeline.inference.tasks.folder_reader import FolderReader
from pipeline.inference.tasks.problems import implied_operator
from pipeline.inference.tasks.records import ResultRows
from pipeline.inference.tasks.restore_files import RestoreFilesTask
from pipeline.inference.tasks.restore_image import ImageRestorer
from pipeline.networks.prior import PriorConfig
from pipeline.runtime.console import log
from pipeline.workflows.common.moved_input import COMPARED_ROWS, Digests
from pipeline.workflows.common.operator_files import digests, read_given
from pipeline.workflows.common.output_dir import Output
from pipeline.workflows.common.summary import SummaryNotes
from pipeline.workflows.restore.config import RestoreConfig

SHARD_ROWS = 512
MEASURED_HEADERS = 200


class ArchiveInput:
    def __init__(self, config: RestoreConfig, listing: Listing, output: Output) -> None:
        self._config, self._folder, self._pixels = config, output.folder, 0
        masks = config.masks and without_outputs(
            list_input(output.external(config.masks, "masks"), output.folder, "masks")
        )
        self._archive = archive = find_archive(listing, masks or None)
        if config.format == "tensor":
            raise Refused(
                f"format=tensor is for measurements, but {archive.root} is an archive. Use png, tiff or jpeg."
            )
        if output.is_new and (self._folder / IMAGES).exists():
            raise Refused(f"output {self._folder} already holds {IMAGES}, which is not ours. Choose another output.")
        self._format, self._scans = config.format, archive.scans[: config.limit]
        self._originals, self._restorer = FolderReader(archive.root, archive.masks), _restorer(config)
        self.count, self.schema, self.settings = (
            len(self._scans),
            result_schema(pa.string()),
            digests(self._restorer.given),
        )
        self.damaged: dict[str, str] = {}
        """Why each original that was restored before has failed now."""
        self.seen_by_workers = {"input": archive.root} | ({"masks": archive.masks} if archive.masks else {})

    def prepare(self, store: RowStore, card: PriorConfig) -> None:
        for note in self._archive.notes:
            log(note)
        if not card.patches:
            log(
                f"This prior only knows whole images of {card.size[1]}×{card.size[0]}, and suits no other size. "
                "builtin:photo, or one trained with patches=true, suits any."
            )
        if self.count == len(self._archive.scans):
            store.forget_failures()
        store.forget(lost_copies(store, self._folder / IMAGES, {scan.id for scan in self._scans}))

    def digests(self, stored: Stored) -> Digests:
        """The checksums of some files that were done before, from all over the archive."""
        done = [scan for scan in self._archive.scans if stored.succeeded(scan.id)]
        return ((scan.id, self._originals.read(scan)[2]) for scan in done[:: len(done) // COMPARED_ROWS + 1])

    def readers(self, batching: Batching) -> list[Reader]:
        starts = range(0, self.count, SHARD_ROWS)
        return [partial(self._originals.pending, batching, self._scans[start : start + SHARD_ROWS]) for start in starts]

    def work(self, model: str) -> BatchTask:
        return RestoreFilesTask(self._originals, self._folder, self._restorer, self._format, ResultRows(model, "png"))

    def keep(self, store: RowStore, rows: Sequence[Record]) -> None:
        """Store the rows. A failure never replaces a success, whose copy may be the last intact picture."""
        self._pixels += sum(json.loads(row["details"]).get("pixels", 0) for row in rows)
        for row in rows:
            if row["status"] == "failed" and store.stored.succeeded(row["id"]):
                self.damaged[row["id"]] = f"{row['error'].rstrip('.')}. Its copy from an earlier run is kept"
        store.add([row for row in rows if row["id"] not in self.damaged])

    def sections(self, store: RowStore, findings: ResultStats) -> list[Section]:
        scans = {scan.id: scan for scan in self._archive.scans}
        return archive_sections(store, findings, self._archive.root, scans, self._folder)

    def remarks(self, seconds: float, rows: int) -> SummaryNotes:
        """Time goes by pixels, and an archive's first files may be unlike the rest, so those are looked at."""
        rest, estimate = self._archive.scans[self.count :], None
        if rest and self._pixels:
            sample = rest[:: len(rest) // MEASURED_HEADERS + 1]
            sizes = [size for scan in sample if (size := pixel_count(self._archive.root / scan.name))]
            estimate = seconds / self._pixels * statistics.mean(sizes or [self._pixels / rows]) * len(rest)
        return SummaryNotes(self._folder / IMAGES, self._archive.ignored, len(rest), estimate)


def _restorer(config: RestoreConfig) -> ImageRestorer:
    """Refuse at once what would fail every file."""
    given = {"kernel": read_given("kernel", config.kernel)} if config.kernel else {}
    operator = config.operator or implied_operator(set(given))
    needs = set(operator.needs())
    if "kernel" in given.keys() - needs:
        raise Refused(f"kernel is set, but this {operator.kind} operator would not use it. Leave out one of the two.")
    remedies = {"kernel": "Set operator.sigma, or kernel=FILE.", "mask": "Set masks=FOLDER."}
    for name in sorted(needs - given.keys() - ({"mask"} if config.masks else set())):
        remedy = remedies.get(name, "An archive has none: store measurements in Parquet.")
        raise Refused(f"the operator {operator.kind} needs a {name}. {remedy}")
    try:
        operator.check({"mask": torch.ones(1, 1)} | {name: torch.tensor(values) for name, values in given.items()})
    except BadRow as error:
        raise Refused(f"kernel {config.kernel}: {error}") from error
    stated = operator if config.operator or given else None
    return ImageRestorer(
        config.solver, stated, config.noise, given, config.strength, config.samples, config.tile, config.seed
    )
