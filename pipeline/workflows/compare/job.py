"""Try several settings of `restore` on a sample of its input, side by side."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial

from pipeline.data.results.manifest import REPORT, SUMMARY, write_json
from pipeline.errors import Refused
from pipeline.evaluation.ranking import TrialResult, in_decibels, ranked, results_of
from pipeline.evaluation.report.side_by_side import Comparison, Pane, render_comparisons
from pipeline.inference.engine.pool import run_pool
from pipeline.inference.engine.worker import Record
from pipeline.inference.tasks.trials import BEFORE, PICTURES, TRUTH, TrialRow, TrialTask, each_alone, picture_path
from pipeline.runtime.console import ProgressBar, count, duration, log
from pipeline.runtime.tracking import registry
from pipeline.version import __version__
from pipeline.workflows.common.config import Summary, started
from pipeline.workflows.common.output_dir import Output
from pipeline.workflows.common.own_units import check_suits_pictures
from pipeline.workflows.compare.config import CompareConfig, Trial
from pipeline.workflows.compare.sample import draw_sample

_SHOWN = (("psnr", 2, "dB"), ("changed", 1, "levels changed"))


@dataclass(frozen=True, kw_only=True)
class CompareSummary(Summary):
    trials: tuple[TrialResult, ...]
    """The best first, where rows have a truth."""
    best: str | None
    """The command for the whole input with the best settings, where rows have a truth."""
    _text: Sequence[str] = field(default=(), repr=False)

    def _lines(self) -> list[str]:
        return list(self._text)


def compare(config: CompareConfig) -> CompareSummary:
    """Run every combination of the `try` lists on a sample of the input, and write a page that shows them all."""
    trials = config.trials()
    with started(config) as cluster:
        output = Output(config.output, "compare")
        pictures = output.folder / PICTURES
        if output.is_new and pictures.exists():
            raise Refused(f"output {output.folder} already holds {PICTURES}, which is not ours. Choose another output.")
        sample = draw_sample(config, trials, output)
        models = {name: registry.pin(name) for name in dict.fromkeys(trial.config.model for trial in trials)}
        for name, model in models.items() if sample.originals else ():
            check_suits_pictures(name, model.prior.card)
        if config.overrides:
            log("The trials do not use overrides. Their commands keep the key.")
        output.check({}, has_results=lambda: False)
        cluster.start(sample.seen_by_workers, {"output": output.folder}, config.plugins)
        with output.claimed(config, cluster, None, tracked=False):
            for earlier in (output.folder / REPORT, output.folder / SUMMARY, *pictures.children()):
                earlier.discard()
            done: list[Record] = []
            for name, model in models.items():
                methods = {
                    number: sample.methods[number] for number, each in enumerate(trials) if each.config.model == name
                }
                rows = [[TrialRow(number, place, row) for number in methods] for place, row in enumerate(sample.rows)]
                total = len(rows) * len(methods)
                run_pool(
                    [partial(each_alone, each) for each in rows],
                    TrialTask(output.folder, methods, sample.originals),
                    done.extend,
                    prior=model.prior,
                    cluster=cluster,
                    plan=config.plan(cluster, most=total),
                    progress_bar=ProgressBar("Comparing", total, "results"),
                )
            done.sort(key=lambda each: each["place"])
            records = [[each for each in done if each["trial"] == number] for number in range(len(trials))]
            plan, ids = config.plan(cluster), [str(row.id) for row in sample.rows]
            commands = [(trial.label, _command(trial)) for trial in trials]
            results = ranked(results_of(commands, records, sample.total / plan.cores))
            facts = {
                "Input": config.recorded().input,
                "Sample": f"{len(ids):,} of {sample.total:,}",
                "Times are for": str(plan),
            }
            comparisons = [_comparison(name, trials, [own[place] for own in records]) for place, name in enumerate(ids)]
            page = render_comparisons(facts, _table(results), [each.command for each in results], comparisons)
            (output.folder / REPORT).write(page.encode())
            content = {"job": "compare", "version": __version__, "sample": ids, "trials": list(map(asdict, results))}
            write_json(output.folder / SUMMARY, content | {"config": config.recorded().model_dump(mode="json")})
    best = results[0].command if results[0].psnr else None
    text = [f"Tried {count(len(trials), 'combination')} on {len(ids):,} of {count(sample.total, 'image')}."]
    text += [*_aligned(_table(results)), *([f"Best:    {best}"] if best else []), f"Report:  {output.folder / REPORT}"]
    failures = {ids[each["place"]]: each["error"] for each in done if each["error"]}
    return CompareSummary(
        trials=tuple(results),
        best=best,
        failed=len(failures),
        failures=tuple(failures.items()),
        too_many_failed=not config.tolerates(len(failures), len(ids)),
        _text=text,
    )


def _command(trial: Trial) -> str:
    """A job's output is its own, so `restore` needs another."""
    output = f"{trial.config.recorded().output.rstrip('/')}-restored"
    return trial.config.model_copy(update={"output": output}).command()


def _table(results: Sequence[TrialResult]) -> list[dict[str, str]]:
    """Without the columns that are empty."""
    rows = [
        {
            "Settings": each.settings,
            "PSNR": in_decibels(each.psnr),
            "Behind the best": in_decibels(each.behind_best),
            "SSIM": "" if each.ssim is None else f"{each.ssim:.3f}",
            "Changed by": "" if each.changed is None else f"{each.changed:.1f} levels",
            "Whole input": "" if each.seconds is None else duration(each.seconds),
            "Failed": f"{each.failed:,}" if each.failed else "",
        }
        for each in results
    ]
    return [{name: cell for name, cell in row.items() if any(each[name] for each in rows)} for row in rows]


def _aligned(table: Sequence[dict[str, str]]) -> list[str]:
    lines = [list(table[0]), *(list(row.values()) for row in table)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return [("  " + "  ".join(map(str.ljust, line, widths))).rstrip() for line in lines]


def _comparison(row_id: str, trials: Sequence[Trial], records: Sequence[Record]) -> Comparison:
    place, done = records[0]["place"], [each for each in records if not each["error"]]
    panes = [
        Pane(trial.label, None if record["error"] else picture_path(place, record["trial"]), _remark(record))
        for trial, record in zip(trials, records, strict=True)
    ]
    references = {name: [Pane(name.title(), picture_path(place, name))] for each in done for name in each["references"]}
    size = max((tuple(each["size"]) for each in done), default=(1, 1))
    centre = max(done, key=lambda each: each.get("changed", 0)).get("centre") if done else None
    return Comparison(
        row_id, references.get(BEFORE, []) + panes + references.get(TRUTH, []), size, centre or (0.5, 0.5)
    )


def _remark(record: Record) -> str:
    scores = [f"{record[name]:.{digits}f} {unit}" for name, digits, unit in _SHOWN if record.get(name) is not None]
    return record["error"] or ", ".join([*scores, *record.get("flags", ())])
