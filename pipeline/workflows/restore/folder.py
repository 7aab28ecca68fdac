"""What `restore` does for an archive."""

import json
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice

import pyarrow as pa

from pipeline.data.datasets.image_folder import Archive, ImageFile, find_archive, without_outputs
from pipeline.data.images.codec import pixel_count
from pipeline.data.results.collisions import TAKEN, blocked_files, refuse_collisions
from pipeline.data.results.copies import done_rows, lineages, lost_copies, original_sha256
from pipeline.data.results.manifest import IMAGES, REPLACED, RESULTS, REVIEW
from pipeline.data.results.names import Naming
from pipeline.data.results.saved_masks import MASKS
from pipeline.data.results.schemas import result_schema
from pipeline.data.results.stamps import Stamps
from pipeline.data.results.store import RowStore, Stored
from pipeline.data.results.suspects import read_suspects, write_suspects
from pipeline.data.storage.compact import NumberByName, Packed
from pipeline.data.storage.listing import Listing, list_input
from pipeline.data.storage.location import printable
from pipeline.errors import Refused
from pipeline.evaluation.findings import ResultStats
from pipeline.evaluation.report.before_after import archive_sections
from pipeline.evaluation.report.render import Section
from pipeline.inference.engine.batching import Batching, Reader
from pipeline.inference.engine.worker import BatchTask, Record
from pipeline.inference.tasks.copy_writer import CopyWriter
from pipeline.inference.tasks.folder_reader import FolderReader
from pipeline.inference.tasks.records import ResultRows
from pipeline.inference.tasks.restore_files import RestoreFilesTask
from pipeline.networks.prior import PriorConfig
from pipeline.runtime.console import count, log
from pipeline.workflows.common.moved_input import COMPARED_ROWS, Digests
from pipeline.workflows.common.operator_files import brightness_warning, digests
from pipeline.workflows.common.output_dir import Output
from pipeline.workflows.common.summary import SummaryNotes
from pipeline.workflows.restore.config import RestoreConfig
from pipeline.workflows.restore.inventory import Circumstances, write_inventory
from pipeline.workflows.restore.overrides import Overrides
from pipeline.workflows.restore.pending import Pending
from pipeline.workflows.restore.saved_masks import SavedMasks

MEASURED_HEADERS = 200
BOTH_LOST = "its copy is missing or cut short, and its original has left the input. The next run no longer lists it"


def open_archive(
    config: RestoreConfig, listing: Listing, output: Output, is_known: Callable[[str], bool] = lambda name: False
) -> Archive:
    """The input's images with the job's masks."""
    masks = None
    if config.masks:
        masks = without_outputs(
            list_input(output.external(config.masks, "masks"), output.folder, "masks", stamped=True)
        )
    archive = find_archive(listing, masks, is_known)
    if config.format == "tensor":
        raise Refused(f"format=tensor is for measurements, but {archive.root} is an archive. Use png, tiff or jpeg.")
    if config.keep_draws or config.interval:
        raise Refused(
            f"{'interval' if config.interval else 'keep_draws'} is for measurements, but {archive.root} is an archive. "
            "Leave it out: samples alone gives each file's spread. Or store the pictures as measurements in Parquet."
        )
    return archive


class ArchiveInput:
    def __init__(self, config: RestoreConfig, listing: Listing, output: Output) -> None:
        self._config, self._output, self._folder = config, output, output.folder
        self.store = store = RowStore(output.folder / RESULTS, result_schema(pa.string()), "input_digest")
        stored = cache(store.peek)
        self._archive = archive = open_archive(
            config, listing, output, lambda name: stored().succeeded(printable(name))
        )
        if output.is_new and (self._folder / IMAGES).exists():
            raise Refused(f"output {self._folder} already holds {IMAGES}, which is not ours. Choose another output.")
        self._naming = Naming(config.names == "same", config.format)
        self._blocked = blocked_files(archive.scans, self._naming)
        self._overrides = Overrides(config, self._folder)
        self._overrides.read((scan.id for scan in archive.scans), archive.root)
        self._originals = FolderReader(archive.root, archive.masks, output.began_with("sidecars"), self._folder / MASKS)
        self._saved_masks = SavedMasks(self._folder / MASKS)
        self.count = min(len(archive.scans), config.limit or len(archive.scans))
        self.settings = digests(self._overrides.restorers[""].given)
        self.damaged: dict[str, str] = {}
        """Why each original that was restored before has failed now."""
        self.seen_by_workers = archive.places()
        self._pixels, self._set_aside, self._notes = 0, 0, list[str]()

    def check(self) -> None:
        """What can be refused only once the output is known to have these settings."""
        if self._naming.same_names:
            done = (row["id"] for row in self.store.rows(["id", "status"]) if row["status"] == "ok")
            refuse_collisions((scan.id for scan in self._archive.scans), done, self._naming, self._folder / IMAGES)

    def _scans(self) -> Iterator[ImageFile]:
        for scan in map(self._overrides.applied, self._archive.scans):
            if "dust" in self._overrides.restorers[scan.overrides].repair and not scan.mask:
                scan = self._saved_masks.applied(scan)
            yield scan._replace(fault=TAKEN) if scan.id in self._blocked else scan

    def digests(self, stored: Stored) -> Digests:
        """Of some files that were done before, from all over the archive. A file that is the same gives its row's."""
        done = Packed(scan for scan in self._scans() if stored.succeeded(scan.id))
        scans = {scan.id: scan for scan in done[:: len(done) // COMPARED_ROWS + 1]}
        for row, details in (each for each in done_rows(self.store) if each[0]["id"] in scans):
            original = self._originals.read(scans[row["id"]])
            yield (
                row["id"],
                row["input_digest"] if original.sha256 == original_sha256(row, details) else original.digest,
            )

    def prepare(self, card: PriorConfig) -> Pending:
        for note in self._archive.notes:
            log(note)
        kernels = (each.given["kernel"] for each in self._overrides.restorers.values() if "kernel" in each.given)
        unused_masks = self._saved_masks.notes(self._archive.scans)
        for warning in (*sorted(set(filter(None, map(brightness_warning, kernels)))), *unused_masks):
            log(warning)
            self._notes.append(f"  {warning}")
        if not card.patches:
            log(
                f"This prior only knows whole images of {card.size[1]}×{card.size[0]}, and suits no other size. "
                "builtin:photo, or one trained with patches=true, suits any."
            )
        store, self._stamps, self._suspects = self.store, Stamps(self._folder), read_suspects(self._folder)
        self._doubt_undone_corrections()
        self._overrides.remember()
        if self.count == len(self._archive.scans):
            store.forget_failures()
        self._forget_lost_copies()
        self._pending, known, earlier = Packed[ImageFile](), 0, cache(partial(lineages, store))
        for scan in islice(self._scans(), self.count):
            suspect = scan.id in self._suspects
            if self._config.recheck or suspect or scan.fault or not self._stamps.unchanged(scan, store.stored):
                known += (done := store.stored.succeeded(scan.id))
                self._pending.append(scan._replace(suspect=suspect, earlier=earlier().get(scan.id)) if done else scan)
        return Pending(len(self._pending), replace(store.stored, finished=known))

    def _doubt_undone_corrections(self) -> None:
        """A file may go back to its row's settings after a killed run wrote its copy with others."""
        if changed := self._overrides.changed(self._archive.scans):
            forms = (form for scan in changed for form in (scan, self._saved_masks.applied(scan)))
            self._suspects |= {scan.id for scan in forms if self._stamps.unchanged(scan, self.store.stored)}
            write_suspects(self._folder, self._suspects)

    def _ids(self) -> NumberByName:
        """Each file's place in the archive."""
        return NumberByName((scan.id, place) for place, scan in enumerate(self._archive.scans))

    def _forget_lost_copies(self) -> None:
        trusting = not self._config.recheck and bool(self._stamps)
        if not (lost := lost_copies(self.store, self._folder / IMAGES, self._naming, trusting)):
            return
        ids, whole = self._ids(), self.count == len(self._archive.scans)
        places = {each: ids.get(each) for each in lost}
        self.store.forget([each for each, place in places.items() if (whole if place is None else place < self.count)])
        # The next run forgets these, so that a picture can be withdrawn by removing both of its files.
        gone = (each for each, place in places.items() if place is None and whole)
        self.store.add(
            [{"id": each, "status": "failed", "error": f"{each}: {BOTH_LOST}", "details": "{}"} for each in gone]
        )

    def readers(self, batching: Batching) -> list[Reader]:
        return [partial(self._originals.pending, batching, shard) for shard in self._pending.shards()]

    def work(self, model: str) -> BatchTask:
        config, on_disk = self._config, not (self._archive.root.scheme or self._folder.scheme)
        linked = on_disk and not self._archive.scans[0].row
        copies = CopyWriter(self._folder, self._naming, config.compression, config.previews, linked)
        return RestoreFilesTask(self._originals, self._overrides.restorers, copies, ResultRows(model, "png"))

    def keep(self, rows: Sequence[Record]) -> None:
        """Store the rows. A failure never replaces a success, whose copy may be the last intact picture."""
        for row in rows:
            if row["status"] == "ok":
                self._pixels += json.loads(row["details"])["pixels"]
                self._set_aside += row["set_aside"]
                self._stamps.add(row["stamp"], row["input_digest"])
                self._suspects.discard(row["id"])
            elif self.store.stored.succeeded(row["id"]):
                self.damaged[row["id"]] = f"{row['error'].rstrip('.')}. Its copy from an earlier run is kept"
        self.store.add([row for row in rows if row["id"] not in self.damaged])

    def save_progress(self) -> None:
        """However the run ends."""
        self.store.flush()
        self._stamps.save()
        write_suspects(self._folder, self._suspects)

    def finish(self) -> None:
        """Every file that was to be looked at has been."""
        if self._pending:
            stored, self._pending = self.store.peek(), Packed()
            sound = (
                scan
                for number, scan in enumerate(self._scans())
                if (scan.id not in self.damaged if number < self.count else self._stamps.unchanged(scan, stored))
            )
            self._stamps.replace(sound, stored)
        stored = self.store.stored
        absent = stored.finished - sum(stored.succeeded(scan.id) for scan in self._archive.scans)
        ids = self._ids() if absent else None
        if ids:
            example = min(row["id"] for row, _ in done_rows(self.store) if ids.get(row["id"]) is None)
            which = f"{example} is" if absent == 1 else f"{absent:,} originals, such as {example}, are"
            self._notes.append(f"  {which} no longer in the input. No copy is removed for that.")
        if self._set_aside:
            self._notes.append(
                f"  The earlier copy of {count(self._set_aside, 'file')} is now in {self._folder / REPLACED}, "
                "since it or its original had changed."
            )
        if self._config.repair == ("noise",):
            self._notes.append("  Only noise was looked for. repair=all also finds dust, scratches, blur and fading.")
        elif "dust" in self._config.repair:
            self._notes.append(
                f"  To correct a mask, edit it in {self._folder / MASKS} and run the same command again."
            )
        facts = Circumstances(self._archive.root, self.damaged, self._overrides.kernels, absent, ids)
        write_inventory(self._config, self._output, self.store, facts)

    def sections(self, findings: ResultStats) -> list[Section]:
        wanted = {row["id"] for row in (*findings.first, *findings.most_flagged)}
        scans = {scan.id: scan._replace(mask=None, sidecar=None) for scan in self._archive.scans if scan.id in wanted}
        originals = {name: partial(self._content, scan) for name, scan in scans.items()}
        return archive_sections(self.store, findings, originals, self._folder)

    def _content(self, scan: ImageFile) -> bytes:
        return self._originals.read(scan).content

    def remarks(self, seconds: float, rows: int) -> SummaryNotes:
        """Time goes by pixels, and an archive's first files may be unlike the rest, so those are looked at."""
        left, estimate = len(self._archive.scans) - self.count, None
        if left and self._pixels:
            sample = self._archive.scans[self.count :: left // MEASURED_HEADERS + 1]
            sizes = [size for scan in sample if (size := pixel_count(self._archive.root / scan.name))]
            estimate = seconds / self._pixels * statistics.mean(sizes or [self._pixels / rows]) * left
        return SummaryNotes(
            self._folder / IMAGES, self._archive.ignored, left, estimate, self._folder / REVIEW, self._notes
        )
