"""What each of `compare`'s trials scored, and their order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.evaluation.metrics import mean_and_interval

Estimate = tuple[float, tuple[float, float] | None]
"""A mean, and its 95% confidence interval."""


@dataclass(frozen=True)
class TrialResult:
    settings: str
    command: str
    """The `restore` that does the whole input with these settings."""
    failed: int
    seconds: float | None
    """What the whole input is likely to take."""
    changed: float | None = None
    """In an archive: the mean RMS change, in levels of 255."""
    psnr: Estimate | None = None
    ssim: float | None = None
    behind_best: Estimate | None = None
    """In dB. It is taken row by row, so its interval is far narrower than that of either PSNR."""


def _mean(records: Sequence[Mapping[str, Any]], name: str) -> float | None:
    values = [each[name] for each in records if each.get(name) is not None]
    return float(np.mean(values)) if values else None


def results_of(
    trials: Sequence[tuple[str, str]], records: Sequence[Sequence[Mapping[str, Any]]], rows_a_core: float
) -> list[TrialResult]:
    """In the order of `trials`, which gives each one's settings and command. Each has a record for every row."""
    results = []
    for (settings, command), own in zip(trials, records, strict=True):
        done, seconds = [each for each in own if not each["error"]], _mean(own, "core_seconds")
        whole = None if seconds is None else seconds * rows_a_core
        results.append(TrialResult(settings, command, len(own) - len(done), whole, _mean(done, "changed")))
    # Means over different rows could not be compared, so a trial that failed where another did not is not ranked.
    scored = [{each["place"] for each in own if each.get("psnr") is not None} for own in records]
    most = max(scored, key=len)
    if not (places := sorted(most)):
        return results
    rows = {trial: [records[trial][place] for place in places] for trial, own in enumerate(scored) if own >= most}
    psnrs = {trial: np.array([each["psnr"] for each in own]) for trial, own in rows.items()}
    best = max(psnrs, key=lambda trial: psnrs[trial].mean())
    for trial, values in psnrs.items():
        behind = None if trial == best else mean_and_interval(psnrs[best] - values)
        results[trial] = replace(
            results[trial], psnr=mean_and_interval(values), ssim=_mean(rows[trial], "ssim"), behind_best=behind
        )
    return results


def ranked(results: Sequence[TrialResult]) -> list[TrialResult]:
    """The highest PSNR first. Without a truth, their order stays."""
    return sorted(results, key=lambda each: -each.psnr[0] if each.psnr else np.inf)


def in_decibels(estimate: Estimate | None) -> str:
    if estimate is None:
        return ""
    mean, interval = estimate
    return f"{mean:.2f} dB" if interval is None else f"{mean:.2f} ± {interval[1] - mean:.2f} dB"
