"""The end of a batch job: summary.json, report.html, MLflow, and the last lines on the terminal."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace

from pipeline.configuration import to_yaml
from pipeline.data.results.manifest import FILES, REPORT, RESULTS, REVIEW, SUMMARY, read_json, write_json
from pipeline.data.storage.location import Location
from pipeline.evaluation.findings import LABELS, ResultStats
from pipeline.evaluation.report.render import Metric, Report, Section, render
from pipeline.inference.engine.pool_job import RunStats
from pipeline.runtime.cluster.resources import Plan
from pipeline.runtime.console import count, duration
from pipeline.version import __version__
from pipeline.workflows.common.config import RayConfig, Summary
from pipeline.workflows.common.output_dir import Output


@dataclass(frozen=True, kw_only=True)
class BatchSummary(Summary):
    """What `sample`, `degrade`, `restore` and `evaluate` return. Counts and metrics cover the whole output."""

    output: str
    ok: int
    skipped: int = 0
    """Rows that an earlier run had finished."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    model: str | None = None
    """The pinned version."""
    seconds: float = 0.0
    flagged: int = 0
    """Rows that do not fit their measurement."""
    ignored: int = 0
    """Files of an archive that are no images."""
    seconds_left: float | None = None
    """With `limit`: what the rows that it left out are likely to take."""
    _text: Sequence[str] = field(default=(), repr=False)

    def _lines(self) -> list[str]:
        return list(self._text)


@dataclass(frozen=True)
class SummaryNotes:
    """What only `restore` has to add."""

    images: Location | None = None
    ignored: int = 0
    left: int = 0
    """The number of rows that `limit` left out."""
    seconds_left: float | None = None
    review: Location | None = None
    others: Sequence[str] = ()

    def lines(self) -> list[str]:
        lines = [f"  Skipped {count(self.ignored, 'file')} of other kinds."] if self.ignored else []
        lines += self.others
        if self.left and self.seconds_left is not None:
            rest = f"  The other {self.left:,} will take about {duration(self.seconds_left)}."
            lines.append(f"{rest} The same command without limit goes on from here.")
        return lines + ([f"Images:  {self.images}", f"Review:  {self.review}"] if self.images else [])


def headline(verb: str, noun: str, stats: RunStats, ok: int, seconds: float) -> str:
    if not stats.new:
        return f"Nothing to do: {count(ok, noun)} {'was' if ok == 1 else 'were'} done before."
    before = f", of which {stats.skipped:,} before this run" if stats.skipped else ""
    return f"{verb} {count(ok, noun)}{before}, in {duration(seconds)}."


def _metric_line(metrics: Mapping[str, float]) -> Iterable[str]:
    numbers = {name: f"{value:,}" if isinstance(value, int) else f"{value:.4g}" for name, value in metrics.items()}
    parts = [f"{LABELS[name][0]} {number} {LABELS[name][1]}".strip() for name, number in numbers.items()]
    return ["  " + each for each in (parts if len(parts) > 4 else [", ".join(parts)]) if each]


def _tells_of(summary: Location, findings: ResultStats) -> bool:
    """Whether the stored summary describes these results. A job that was killed at its end leaves an older one."""
    if not summary.exists():
        return False
    told = read_json(summary)
    return (told["counts"]["ok"], told["counts"]["failed"], told["metrics"]) == (
        findings.ok,
        findings.failed,
        findings.metrics,
    )


def publish(
    job: str,
    verb: str,
    config: RayConfig,
    output: Output,
    findings: ResultStats,
    sections: Callable[[], Sequence[Section]],
    *,
    model: str,
    plan: Plan,
    stats: RunStats,
    began: float,
    remarks: SummaryNotes = SummaryNotes(),
) -> BatchSummary:
    seconds, rows = time.monotonic() - began, findings.ok + findings.failed
    counts = {"rows": rows, "ok": findings.ok, "failed": findings.failed, "skipped": stats.skipped}
    counts |= {"flagged": findings.flagged, "ignored": remarks.ignored} if job == "restore" else {}
    folder = output.folder
    summary, page = folder / SUMMARY, folder / REPORT
    # A run that found nothing to do leaves the record of the one that did the work.
    if changed := bool(stats.new) or not (page.exists() and _tells_of(summary, findings)):
        facts = {
            "Model": model,
            "Rows": f"{findings.ok:,} ok, {findings.failed:,} failed",
            "Time": f"{duration(seconds)} on {stats.plan or plan}",
            "Output": str(folder),
        }
        metrics = [
            Metric(LABELS[name][0], value, findings.intervals.get(name), LABELS[name][1])
            for name, value in findings.metrics.items()
        ]
        yaml = to_yaml(config.recorded())
        groups = [
            replace(group, values={LABELS[name][0]: value for name, value in group.values.items()})
            for group in findings.groups
        ]
        report = Report(
            f"scorepipe {job}", facts, metrics, groups, sections(), findings.failures, findings.failed, yaml
        )
        report = replace(report, links={REVIEW: "Review every file", FILES: "List of files"} if remarks.review else {})
        page.write(render(report).encode())
        content = {
            "job": job,
            "version": __version__,
            "model": model,
            "counts": counts,
            "metrics": findings.metrics,
            "intervals": findings.intervals,
            "groups": [asdict(group) for group in findings.groups],
            **findings.tables,
            "seconds": seconds,
            "solve_seconds": stats.seconds,
            **({} if remarks.seconds_left is None else {"seconds_left": remarks.seconds_left}),
            "rows_by_worker": sorted(stats.rows_by_worker.values(), reverse=True),
            "config": config.recorded().model_dump(mode="json"),
        }
        write_json(summary, content)
    if run := output.mlflow_run(needed=changed):
        run.log_results({**findings.metrics, **counts}, {SUMMARY: summary.read(), REPORT: page.read()})
    scores = _metric_line(findings.metrics) if findings.account is None or "psnr" in findings.metrics else ()
    text = [headline(verb, "image", stats, findings.ok, seconds), *scores, *(findings.account or ()), *findings.notes]
    text += remarks.lines()
    text += [f"Model:   {model}", *([f"Results: {folder / RESULTS}"] if job != "evaluate" else []), f"Report:  {page}"]
    return BatchSummary(
        output=str(folder),
        ok=findings.ok,
        skipped=stats.skipped,
        failed=findings.failed,
        failures=tuple(findings.failures),
        too_many_failed=not config.tolerates(findings.failed, rows),
        metrics=findings.metrics,
        model=model,
        seconds=seconds,
        flagged=findings.flagged,
        ignored=remarks.ignored,
        seconds_left=remarks.seconds_left,
        _text=text,
    )
