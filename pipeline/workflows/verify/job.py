"""Check an archive's copies, and its originals, against the checksums that `restore` recorded."""

import csv
import io
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import pyarrow as pa
from pydantic import Field

from pipeline.data.datasets.image_folder import Archive, find_archive, without_outputs
from pipeline.data.datasets.spreadsheet import as_text
from pipeline.data.results.manifest import MANIFEST, RESULTS, VERIFICATION, read_manifest
from pipeline.data.results.schemas import result_schema
from pipeline.data.results.store import RowStore
from pipeline.data.results.suspects import read_suspects, write_suspects
from pipeline.data.storage.compact import Packed, sorted_on_disk
from pipeline.data.storage.listing import list_input
from pipeline.data.storage.location import Location
from pipeline.errors import Refused
from pipeline.inference.engine.pool import run_pool
from pipeline.inference.engine.worker import Record
from pipeline.inference.tasks.checksums import Check, ChecksumTask, read_checks
from pipeline.inference.tasks.folder_reader import FolderReader
from pipeline.runtime.cluster.resources import Device
from pipeline.runtime.console import ProgressBar, count, log
from pipeline.workflows.common.config import BatchConfig, PathOrUri, Summary, started
from pipeline.workflows.verify.pairing import UNCHECKED, Finding, pair_copies, pair_originals

NAMED = 10
"""So many files with each kind of problem are named on the terminal."""


class VerifyConfig(BatchConfig):
    output: PathOrUri = Field(description="What `restore` made of an archive.")
    input: PathOrUri | None = Field(None, description="The archive, wherever it is now, to check the originals too.")
    masks: PathOrUri | None = Field(None, description="Masks that lie inside the input, and are no originals.")
    device: Device = Field("cpu", description="Checksums need no GPU.")

    def inputs(self) -> dict[str, str]:
        return super().inputs() | {"output": self.output}


@dataclass(frozen=True, kw_only=True)
class VerifySummary(Summary):
    copies: int
    originals: int
    """How many of each are intact."""
    problems: Mapping[str, int]
    """How many files have each kind of problem, such as "missing copy"."""
    _text: Sequence[str] = field(default=(), repr=False)

    def _lines(self) -> list[str]:
        return list(self._text)


class _Tally:
    def __init__(self) -> None:
        self.intact, self.unchecked, self.findings = Counter[str](), 0, Packed[Finding]()

    def add(self, finding: Finding) -> None:
        if finding.problem == UNCHECKED:
            self.unchecked += 1
        else:
            self.findings.append(finding)

    def keep(self, rows: Sequence[Record]) -> None:
        for row in rows:
            if row["problem"]:
                self.add(Finding(**row))
            else:
                self.intact[row["what"]] += 1

    def suspects(self) -> set[str]:
        """An original that is missing leaves nothing to do again."""
        ignored = {("original", "missing"), *[("original", "changed")] * self.is_another_input()}
        return {each.owner for each in self.findings if each.owner and each[:2] not in ignored}

    def is_another_input(self) -> bool:
        return sum(each[:2] == ("original", "changed") for each in self.findings) > max(2, self.intact["original"])


def verify(config: VerifyConfig) -> VerifySummary:
    """Read every copy, and with `input` every original. The next `restore` does again what is wrong."""
    output = Location.parse(config.output, "output")
    if not (output / MANIFEST).exists():
        raise Refused(f"output {output} has no {MANIFEST}. Give a folder that `scorepipe restore` wrote.")
    manifest = read_manifest(output, "restore") or {}
    store = RowStore(output / RESULTS, result_schema(pa.string()), "input_digest")
    with started(config) as cluster, ExitStack() as held:
        archive = _archive(config, output, store)
        root = archive.root if archive else output
        cluster.start({"output": output} | ({"input": root} if archive else {}), {}, config.plugins)
        try:
            held.enter_context(cluster.leased("output", output, f"output {output}"))
            writable = True
        except OSError as error:
            writable = False
            log(f"{output} cannot be written to ({error}), so what is found is only printed.")
        with_masks = bool(manifest["settings"].get("masks"))
        paired = chain(pair_copies(store, output), pair_originals(store, archive.scans, with_masks) if archive else ())
        tally, checks = _Tally(), Packed[Check]()
        for each in paired:
            checks.append(each) if isinstance(each, Check) else tally.add(each)
        if checks:
            run_pool(
                [partial(read_checks, FolderReader(root, None), shard) for shard in checks.shards()],
                ChecksumTask(output, root),
                tally.keep,
                prior=None,
                cluster=cluster,
                plan=config.plan(cluster, most=len(checks)),
                progress_bar=ProgressBar("Verifying", len(checks), "files"),
            )
        if writable:
            # Without the originals, what an earlier check found of them still stands.
            write_suspects(
                output,
                tally.suspects() | (set() if archive and not tally.is_another_input() else read_suspects(output)),
            )
            _write_findings(output / VERIFICATION, sorted_on_disk(tally.findings))
    return _summary(config, tally, output / VERIFICATION if writable else None)


def _archive(config: VerifyConfig, output: Location, store: RowStore) -> Archive | None:
    if not config.input:
        return None
    listing = without_outputs(list_input(Location.parse(config.input, "input"), output, stamped=True))
    masks = list_input(Location.parse(config.masks, "masks"), output, "masks") if config.masks else None
    return find_archive(listing, masks, store.peek().succeeded)


def _write_findings(file: Location, findings: Iterator[Finding]) -> None:
    with tempfile.TemporaryFile() as content:
        text = io.TextIOWrapper(content, "utf-8-sig", newline="")
        rows = ((as_text(each.path), each.what, each.problem) for each in findings)
        csv.writer(text).writerows(chain([("path", "what", "problem")], rows))
        text.detach().seek(0)
        file.write(content)


def _summary(config: VerifyConfig, tally: _Tally, listing: Location | None) -> VerifySummary:
    problems, named = Counter[str](), defaultdict[str, list[str]](list)
    for each in sorted_on_disk(tally.findings):
        problems[kind := f"{each.problem} {each.what}"] += 1
        if listing is None or len(named[kind]) < NAMED:
            named[kind].append(each.path)
    copies, originals = tally.intact["copy"], tally.intact["original"]
    intact = f"{copies:,} {'copy' if copies == 1 else 'copies'}"
    intact += f" and {count(originals, 'original')}" if config.input else ""
    text = [f"Intact: {intact}." if problems else f"All is intact: {intact}."]
    if tally.unchecked:
        text.append(f"  An earlier version recorded no checksum for {count(tally.unchecked, 'more file')}.")
    for kind, number in problems.items():
        problem, _, what = kind.rpartition(" ")
        text.append(f"{'Copies' if what == 'copy' else 'Originals'} that are {problem} ({number:,}):")
        text += [f"  {path}" for path in named[kind]]
        text += [f"  and {number - len(named[kind]):,} more"] if number > len(named[kind]) else []
    if tally.is_another_input():
        text.append("Most originals differ, so this may be another input. They are not marked to be done again.")
    if listing and tally.suspects():
        text.append(
            "The next restore does again those whose original it can read, and moves their old copies to replaced/."
        )
    if listing and problems:
        text.append(f"List: {listing}")
    found = len(tally.findings)
    return VerifySummary(
        copies=copies,
        originals=originals,
        problems=dict(problems),
        too_many_failed=not config.tolerates(found, found + copies + originals),
        _text=text,
    )
