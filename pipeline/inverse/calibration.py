"""A calibration: a factor for each operator and noise among the rows with a truth, and the rows that it holds for."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline.errors import BadRow, Refused
from pipeline.inverse.intervals import Scaling, Scores
from pipeline.inverse.noise import Noise
from pipeline.inverse.operators import Operator
from pipeline.inverse.problem import Problem
from pipeline.settings import flatten

LEAST_ROWS = 4
MOST_LEVEL = 0.999
_MEASURED_MARGIN = 1.5
"""A row may measure this many times more or fewer values than any that was calibrated on."""

DamageKeys = dict[str, Any]
"""The keys of a row's operator and noise, with dots."""
Span = tuple[float, float]


def damage_keys(operator: Operator, noise: Noise | None) -> DamageKeys:
    """Of the damage as it is stated. What is estimated for each row is part of the method that is calibrated."""
    stated = {"kind": "estimated"} if noise is None else noise.model_dump(mode="json")
    return flatten({"operator": operator.model_dump(mode="json", exclude_none=True), "noise": stated})


def measured_share(problem: Problem) -> float:
    """One row's measured values for each unknown one. It tells 16 views from 64, which the operator's keys do not."""
    return int(problem.observed.sum()) / math.prod(problem.x_shape)


def check_request(samples: int, keep_draws: bool, interval: float | None, has_calibration: bool) -> None:
    """Raises ValueError if these settings do not go together."""
    if has_calibration and interval is None:
        raise ValueError("calibration is set, but interval is not. Add the share to cover, such as interval=0.9")
    if interval is not None and not has_calibration:
        raise ValueError("interval needs calibration: measurements like these, each with its truth")
    if samples == 1 and (keep_draws or interval is not None):
        key = "keep_draws" if interval is None else "interval"
        raise ValueError(f"{key} needs several draws, but samples is 1. Add samples=8, or at least 2")


class ScoredRow(NamedTuple):
    damage: DamageKeys
    measured: float
    scores: Scores


class Scope(NamedTuple):
    """The damage of rows that share a factor. A number that varies among them, such as sigma, has a span."""

    shared: DamageKeys
    spans: dict[str, Span]

    @classmethod
    def of(cls, damages: Sequence[DamageKeys]) -> "Scope":
        shared = {key: value for key, value in damages[0].items() if all(each[key] == value for each in damages)}
        return cls(shared, {key: _span(each[key] for each in damages) for key in damages[0] if key not in shared})

    def holds(self, damage: DamageKeys) -> bool:
        """A span is widened by its own length, since a new row often lies a little outside that of a few others."""
        return {key: value for key, value in damage.items() if key not in self.spans} == self.shared and all(
            isinstance(damage.get(key), float) and 2 * low - high <= damage[key] <= 2 * high - low
            for key, (low, high) in self.spans.items()
        )

    def __str__(self) -> str:
        return _in_words(self.shared | {key: f"{low:.3g}…{high:.3g}" for key, (low, high) in self.spans.items()})


def scope_for(damage: DamageKeys, scopes: Sequence[Scope]) -> int:
    """The place of the first scope that holds this damage. Raises BadRow if none does."""
    for place, scope in enumerate(scopes):
        if scope.holds(damage):
            return place
    raise BadRow(
        f"it has {_in_words(damage)}, but the calibration is for {', and for '.join(map(str, scopes[:3]))}. "
        f"Calibrate on at least {LEAST_ROWS} rows with this operator and noise."
    )


class Stratum(NamedTuple):
    scope: Scope
    measured: Span
    scaling: Scaling

    @classmethod
    def of(cls, rows: Sequence[ScoredRow], level: float) -> "Stratum":
        scope, scaling = Scope.of([row.damage for row in rows]), Scaling.of([row.scores for row in rows], level)
        if not math.isfinite(scaling.factor):
            raise Refused(
                f"calibration: the draws for {scope} are all alike, but miss the truth, so their spread gives no "
                "bounds. Check the noise level, or use a solver that draws at random."
            )
        return cls(scope, _span(row.measured for row in rows), scaling)


@dataclass(frozen=True)
class Calibration:
    level: float
    strata: tuple[Stratum, ...]

    @classmethod
    def of(cls, rows: Sequence[ScoredRow], level: float) -> "Calibration":
        groups = strata_of([row.damage for row in rows])
        return cls(level, tuple(Stratum.of([rows[place] for place in group], level) for group in groups))

    def factor(self, damage: DamageKeys, measured: float) -> float:
        """Raises BadRow for a row that is unlike those that were calibrated on."""
        stratum = self.strata[scope_for(damage, [each.scope for each in self.strata])]
        low, high = stratum.measured
        if not low / _MEASURED_MARGIN <= measured <= high * _MEASURED_MARGIN:
            raise BadRow(
                f"it has {measured:.3g} measured values for each unknown one, but the calibration's rows have "
                f"{low:.3g} to {high:.3g}. Calibrate on rows that were measured as this one was."
            )
        return stratum.scaling.factor

    def record(self) -> list[dict[str, Any]]:
        """For JSON."""
        return [
            {"level": self.level, **each.scaling._asdict(), **each.scope._asdict(), "measured": each.measured}
            for each in self.strata
        ]

    @classmethod
    def from_record(cls, record: Sequence[Any]) -> "Calibration":
        strata = (
            Stratum(Scope(each["shared"], each["spans"]), each["measured"], Scaling(*map(each.get, Scaling._fields)))
            for each in record
        )
        return cls(record[0]["level"], tuple(strata))


def strata_of(damages: Sequence[DamageKeys]) -> list[list[int]]:
    """The places of the rows that share a factor: first equal rows, then the others that differ only in numbers."""
    equal = _grouped(range(len(damages)), lambda place: damages[place])
    others = sorted(place for group in equal if len(group) < LEAST_ROWS for place in group)
    alike = _grouped(others, lambda place: _without_numbers(damages[place]))
    if strata := [group for group in (*equal, *alike) if len(group) >= LEAST_ROWS]:
        return strata
    raise Refused(
        f"calibration needs at least {LEAST_ROWS} usable rows with a truth for one operator and noise, and has "
        f"{max(map(len, alike), default=0)}. Give it more: dozens of small pictures, or a few large ones."
    )


def _without_numbers(damage: DamageKeys) -> DamageKeys:
    return {key: None if isinstance(value, float) else value for key, value in damage.items()}


def _in_words(damage: DamageKeys) -> str:
    return " ".join(f"{key}={value!s:.200}" for key, value in damage.items())


def _grouped(places: Iterable[int], key: Callable[[int], DamageKeys]) -> list[list[int]]:
    groups = defaultdict(list)
    for place in places:
        groups[json.dumps(key(place), sort_keys=True)].append(place)
    return [groups[name] for name in sorted(groups)]


def _span(values: Iterable[float]) -> Span:
    ordered = sorted(values)
    return ordered[0], ordered[-1]
