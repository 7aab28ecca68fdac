"""The argument `calibration` of `reconstruct`: examples with a truth, or what an earlier call made of some."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from pipeline.errors import BadRow, Refused
from pipeline.inverse.calibration import Calibration, ScoredRow, measured_share, strata_of
from pipeline.inverse.intervals import Scores, bounds
from pipeline.inverse.operators.base import Shape
from pipeline.reconstruction import arrays
from pipeline.reconstruction.rows import Row
from pipeline.reconstruction.solving import Arguments, Reconstruction, naming_row
from pipeline.units import ValueRange

_MOST_OVERSHOOT = 4
"""As for a job's rows. A truth in other units would give bounds that are far too wide, and no error."""


@dataclass(frozen=True)
class BoundCalibration:
    """A calibration, with the arguments that it holds for."""

    calibration: Calibration
    arguments: Mapping[str, Any] = field(repr=False)

    def record(self) -> list[dict[str, Any]]:
        """As in a job's summary.json."""
        return self.calibration.record()

    def factors(self, rows: list[Row], arguments: Mapping[str, Any], batched: bool) -> list[float]:
        """Each row's, in a call with these arguments."""
        for name, value in arguments.items():
            if value != self.arguments[name]:
                raise Refused(
                    f"calibration was made with another value of {name}. Give the same, or calibrate again with "
                    "calibration=(y, truth)."
                )
        factors = []
        for place, row in enumerate(rows):
            with naming_row(place, batched):
                factors.append(self.calibration.factor(row.stated, measured_share(row.problem)))
        return factors


class Examples(NamedTuple):
    """A batch of measurements with their truths."""

    y: Any
    truth: Any
    tensors: Any

    @classmethod
    def of(cls, given: Any, tensors: Any) -> "Examples":
        """`tensors` are those of the call, which serve the examples too if they serve all of its rows."""
        if not isinstance(given, tuple | list) or len(given) not in (2, 3):
            raise Refused(
                "calibration must be (y, truth) or (y, truth, tensors), with a batch of measurements and their true "
                "images, or the calibration of an earlier result."
            )
        if len(given) == 2 and isinstance(tensors, list | tuple):
            raise Refused("tensors has an entry for each row, so calibration needs its own: give (y, truth, tensors).")
        return cls(given[0], given[1], given[2] if len(given) == 3 else tensors)

    def calibrated(
        self, rows: list[Row], given: Arguments, units: ValueRange, solved: Callable[..., list[Reconstruction]]
    ) -> Calibration:
        """`rows` are those of these examples."""
        assert given.interval
        strata_of([row.stated for row in rows])  # Refuses too few rows before any is solved.
        truths = self._truths(len(rows), rows[0].problem.x_shape, units)
        ids = tuple(f"calibration {place}" for place in range(len(rows)))
        results = solved(rows, given.model_copy(update={"ids": ids, "keep_draws": False}), True)
        scored = [
            ScoredRow(row.stated, measured_share(row.problem), Scores.of(*_on_host(result), truth))
            for row, result, truth in zip(rows, results, truths, strict=True)
        ]
        return Calibration.of(scored, given.interval)

    def _truths(self, count: int, shape: Shape, units: ValueRange) -> np.ndarray:
        """(count, C, H, W)."""
        if self.truth is None:
            raise BadRow("truth is None. Give the true image of each measurement.")
        truth = arrays.measurement(self.truth, "truth").cpu().numpy()
        if truth.shape not in [(count, *shape), *[(count, *shape[1:])] * (shape[0] == 1)]:
            raise BadRow(f"truth has the shape {list(truth.shape)}, but the unknowns have {[count, *shape]}.")
        if not np.abs(units.to_unit(truth)).max() <= _MOST_OVERSHOOT:
            raise BadRow(f"truth reaches {np.abs(truth).max():g}, but the prior's values are on {units}.")
        return truth.reshape(count, *shape)


def _on_host(result: Reconstruction) -> tuple[np.ndarray, np.ndarray]:
    return result.x.cpu().numpy(), result.spread.cpu().numpy()


def with_bounds(result: Reconstruction, factor: float) -> Reconstruction:
    lower, upper = (torch.from_numpy(each) for each in bounds(*_on_host(result), factor))
    return replace(result, lower=lower, upper=upper)


@contextmanager
def naming_calibration() -> Iterator[None]:
    try:
        yield
    except (BadRow, Refused) as error:
        if str(error).startswith("calibration"):
            raise
        raise type(error)(f"calibration: {error}") from None
