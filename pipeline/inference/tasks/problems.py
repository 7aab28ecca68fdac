"""From a stored row to a problem that a solver can take, or to the reason why it cannot."""

import json

import torch
from pydantic import ValidationError

from pipeline.data.datasets.measurements import Measurement
from pipeline.errors import BadRow
from pipeline.inverse.assembly import checked_problem, implied_operator
from pipeline.inverse.noise import AnyNoise, Noise
from pipeline.inverse.operators import AnyOperator, Operator
from pipeline.inverse.problem import Problem
from pipeline.settings import Settings, explain
from pipeline.units import UNIT, ValueRange


class _RowSettings(Settings):
    operator: AnyOperator | None = None
    noise: AnyNoise | None = None


def tensor_columns() -> list[str]:
    """The names of the tensor columns that any known operator may read."""
    return sorted({"mask", "kernel", *(name for kind in Operator.kinds.values() for name in kind.columns)})


def stated_damage(row: Measurement, operator: Operator | None, noise: Noise | None) -> tuple[Operator, Noise | None]:
    """The row's own operator and noise come before the job's."""
    if row.fault:
        raise BadRow(row.fault)
    try:
        own = _RowSettings(operator=json.loads(row.operator or "null"), noise=json.loads(row.noise or "null"))
    except ValidationError as error:
        raise BadRow(explain(error, [_RowSettings])) from error
    return own.operator or operator or implied_operator(set(row.tensors)), own.noise or noise


def build_problem(
    row: Measurement, operator: Operator | None, noise: Noise | None, strength: float = 1.0, units: ValueRange = UNIT
) -> Problem:
    """A batch of one, on the CPU and on [0, 1], for a prior with the range `units`."""
    operator, noise = stated_damage(row, operator, noise)
    if noise is None:
        raise BadRow(
            'it has no noise. Give the row one, such as {"kind": "gaussian", "sigma": 0.05}, or set noise.sigma.'
        )
    tensors = {name: torch.from_numpy(values.copy()) for name, values in row.tensors.items()}
    y = tensors.pop("y")
    return checked_problem(y, operator, noise.times(strength), tensors, row.x_shape, units=units)
