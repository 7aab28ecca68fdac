"""What a folder of results adds up to, and which of its rows are worth showing."""

import bisect
import json
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from operator import itemgetter
from typing import Any

import numpy as np

from pipeline.data.results.store import RowStore
from pipeline.evaluation.account import Tally, noise_was_estimated
from pipeline.evaluation.metrics import mean_and_interval
from pipeline.evaluation.report.render import Group
from pipeline.inverse.diagnostics import OTHER_SIZE, POOR_FIT, TOO_FAINT

LABELS = {
    "psnr": ("PSNR", "dB"),
    "measurement_psnr": ("PSNR before", "dB"),
    "ssim": ("SSIM", ""),
    "residual": ("residual", ""),
    "estimated_noise": ("estimated noise", ""),
    "coverage": ("coverage", ""),
    "interval_width": ("interval width", ""),
    "denoising_error": ("denoising error", ""),
    "bits_per_dimension": ("bits per dimension", ""),
    "frechet_distance": ("Fréchet distance", ""),
    "frechet_distance_floor": ("Fréchet distance, real against real", ""),
    "kernel_distance": ("kernel distance", ""),
    "kernel_distance_floor": ("kernel distance, real against real", ""),
    "nearest_distance": ("nearest training image", ""),
    "nearest_distance_floor": ("nearest training image, from real ones", ""),
    "sample_count": ("samples", ""),
    "floor_count": ("real images in their place", ""),
}
LISTED_FAILURES = 200
MAX_GROUPS = 24
WORST = 6
_UNNAMED = ("kind", "spectrum", "coarse", "by_brightness", "by_region")
_ROW_METRICS = ("psnr", "measurement_psnr", "ssim", "residual", "estimated_noise", "coverage", "interval_width")

Row = dict[str, Any]


@dataclass
class ResultStats:
    ok: int = 0
    failed: int = 0
    failures: list[tuple[str, str]] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)
    first: list[Row] = field(default_factory=list)
    """The rows with the lowest ids, from each group in turn."""
    worst: list[Row] = field(default_factory=list)
    flagged: int = 0
    """Rows that do not fit their measurement."""
    most_flagged: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    account: list[str] | None = None
    """For an archive: what was repaired, in sentences, which stand in place of the metrics on the terminal."""
    tables: dict[str, list[Row]] = field(default_factory=dict)
    """For summary.json alone."""

    def fail(self, row_id: object, cause: str) -> None:
        self.failed += 1
        if len(self.failures) < LISTED_FAILURES:
            self.failures.append((str(row_id), cause))


def _words(settings: Mapping[str, Any]) -> str:
    if "operators" in settings:
        return " then ".join(map(_words, settings["operators"]))
    given = ", ".join(f"{key} {value}" for key, value in settings.items() if key not in _UNNAMED)
    return f"{settings['kind']} ({given})" if given else settings["kind"]


def _group(details: Mapping[str, Any]) -> str:
    noise = f"{details['noise']['kind']}, estimated" if noise_was_estimated(details) else _words(details["noise"])
    return f"{_words(details['operator'])}; {noise}"


def _badness(row: Row) -> tuple[bool, float, Any]:
    """The lowest PSNR first, and after those with a truth, the highest residual."""
    return row["psnr"] is None, -(row["residual"] or 0) if row["psnr"] is None else row["psnr"], row["id"]


def _keep_least(rows: list[Row], row: Row, most: int, key: Callable[[Row], Any]) -> None:
    if len(rows) < most or (rows and key(row) < key(rows[-1])):
        bisect.insort(rows, row, key=key)
        del rows[most:]


def read_findings(store: RowStore, shown: int, damaged: Mapping[str, str] | None = None) -> ResultStats:
    """Sum up the stored rows. Those in `damaged` count as failed for its causes, although their results are kept."""
    findings, flags, sizes = ResultStats(), Counter[str](), Counter[str]()
    left_out, examples, tally = Counter[str](), dict[str, str](), Tally()
    values: dict[str, dict[str, array[float]]] = defaultdict(lambda: defaultdict(lambda: array("d")))
    first: dict[str, list[Row]] = defaultdict(list)
    for row in store.rows(["id", "status", "error", "residual", "psnr", "ssim", "details"]):
        if row["status"] == "failed" or (damaged and row["id"] in damaged):
            findings.fail(row["id"], (damaged or {}).get(row["id"], row["error"]))
            continue
        findings.ok += 1
        details = json.loads(row.pop("details"))
        group = _group(details) if "operator" in details else ""
        group = group if group in sizes or len(sizes) < MAX_GROUPS else "others"
        row |= {name: details.get(name) for name in _ROW_METRICS if name not in row} | {"group": group}
        sizes[group] += 1
        for lost in details.get("left_out", ()):
            left_out[lost] += 1
            examples[lost] = min(examples.get(lost, row["id"]), row["id"])
        if "pages" in details or "confidence" in details or "found" in details:
            tally.add(str(row["id"]), details)
        flags.update(details.get("flags", ()))
        for name in _ROW_METRICS:
            if row[name] is not None:
                values[group][name].append(row[name])
        _keep_least(first[group], row, shown, itemgetter("id"))
        if POOR_FIT in details.get("flags", ()):
            _keep_least(findings.most_flagged, row, LISTED_FAILURES, lambda each: (-each["residual"], each["id"]))
        _keep_least(findings.worst, row, WORST, _badness)
    for name in _ROW_METRICS:
        everything = np.sort(np.concatenate([[], *(group[name] for group in values.values())]))
        if len(everything):
            findings.metrics[name], interval = mean_and_interval(everything)
            findings.intervals |= {name: interval} if interval else {}
    for group in sorted(values):
        means = {
            name: float(np.mean(values[group][name])) if values[group][name] else None for name in findings.metrics
        }
        findings.groups.append(Group(group, sizes[group], means))
    turns = chain.from_iterable(zip_longest(*(first[group] for group in sorted(first))))
    findings.first = [row for row in turns if row][:shown]
    findings.failures.sort()
    findings.account = tally.sentences() if tally.files == findings.ok > 0 else None
    findings.flagged = flags[POOR_FIT]
    if findings.flagged:
        verbs = (
            "does not fit its measurement, and comes"
            if findings.flagged == 1
            else "do not fit their measurement, and come"
        )
        findings.notes.append(
            f"  {findings.flagged:,} of them {verbs} first in the report. Check the operator and the noise."
        )
    if flags[OTHER_SIZE]:
        findings.notes.append(
            f"  {flags[OTHER_SIZE]:,} of them are not of the size that the prior knows. "
            "One trained with patches=true suits any."
        )
    if flags[TOO_FAINT]:
        findings.notes.append(
            f"  {flags[TOO_FAINT]:,} of them vary by less than a thousandth of the prior's range, so their contrast "
            "was taken for noise. Give y in the prior's units, or train a prior with a range that suits it."
        )
    for lost, number in sorted(left_out.items()):
        which = (
            f"the copy of {examples[lost]}" if number == 1 else f"{number:,} copies, such as that of {examples[lost]}"
        )
        findings.notes.append(f"  Left out of {which}: {lost}.")
    return findings
