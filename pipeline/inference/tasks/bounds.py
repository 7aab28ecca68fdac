"""What `interval` adds to a row's record: its scores while a job calibrates, and its bounds afterwards."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.data.results.schemas import tensor_cells
from pipeline.inverse.calibration import Calibration, DamageKeys, ScoredRow
from pipeline.inverse.intervals import Scores, bounds, covered

Conditions = tuple[DamageKeys, float]
"""A row's stated damage, and its `measured_share`."""
Additions = tuple[dict[str, Any], dict[str, Any]]
"""Cells, and details."""

SCORE_COLUMNS = {
    "damage": pa.string(),
    "measured": pa.float64(),
    "ratios": pa.list_(pa.float64()),
    "errors": pa.list_(pa.float64()),
    "mean_relative_width": pa.float64(),
}


class Scoring:
    def __call__(self, conditions: Conditions, x: np.ndarray, spread: np.ndarray, truth: Any) -> Additions:
        damage, measured = conditions
        return {"damage": json.dumps(damage), "measured": measured, **Scores.of(x, spread, truth)._asdict()}, {}

    @staticmethod
    def read(cells: Mapping[str, Any]) -> ScoredRow:
        scores = Scores(np.array(cells["ratios"]), np.array(cells["errors"]), cells["mean_relative_width"])
        return ScoredRow(json.loads(cells["damage"]), cells["measured"], scores)


@dataclass(frozen=True)
class Bounding:
    calibration: Calibration

    def __call__(
        self, conditions: Conditions, x: np.ndarray, spread: np.ndarray, truth: np.ndarray | None
    ) -> Additions:
        lower, upper = bounds(x, spread, self.calibration.factor(*conditions))
        details = {"interval": self.calibration.level, "interval_width": float((upper - lower).mean(dtype=np.float64))}
        details |= {} if truth is None else {"coverage": float(covered(truth, lower, upper).mean())}
        return tensor_cells("lower", lower) | tensor_cells("upper", upper), details
