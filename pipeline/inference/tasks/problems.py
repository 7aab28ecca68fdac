"""From a stored row to a problem that a solver can take, or to the reason why it cannot."""

import json
import math

import torch
from pydantic import ValidationError
from torch import Tensor

from pipeline.data.datasets.measurements import Measurement
from pipeline.diffusion.randomness import RowNoise
from pipeline.errors import BadRow
from pipeline.inverse.noise import AnyNoise, Noise
from pipeline.inverse.operators import AnyOperator, Operator
from pipeline.inverse.problem import Problem
from pipeline.settings import Settings, explain

MAX_PIXELS = 2**24
MAX_SIDE = 2**16
MAX_OVERSHOOT = 20
"""The largest ratio of y's RMS to that of a bright image's measurement. Intensities on 0 to 255 are far past this."""


class _RowSettings(Settings):
    operator: AnyOperator | None = None
    noise: AnyNoise | None = None


def tensor_columns() -> list[str]:
    """The names of the tensor columns that any known operator may read."""
    return sorted({"mask", "kernel", *(name for kind in Operator.kinds.values() for name in kind.columns)})


def implied_operator(columns: set[str]) -> Operator:
    """Where nothing names an operator, a kernel means blur and a mask means missing pixels."""
    steps = [{"kind": kind} for kind, column in (("blur", "kernel"), ("mask", "mask")) if column in columns]
    return Operator.parse(
        {"kind": "chain", "operators": steps} if len(steps) > 1 else steps[0] if steps else "identity"
    )


def build_problem(row: Measurement, operator: Operator | None, noise: Noise | None, strength: float = 1.0) -> Problem:
    """A batch of one, on the CPU. The row's own operator and noise come before the job's."""
    if row.fault:
        raise BadRow(row.fault)
    try:
        own = _RowSettings(operator=json.loads(row.operator or "null"), noise=json.loads(row.noise or "null"))
    except ValidationError as error:
        raise BadRow(explain(error, [_RowSettings])) from error
    operator, noise = own.operator or operator or implied_operator(set(row.tensors)), own.noise or noise
    if noise is None:
        raise BadRow(
            'it has no noise. Give the row one, such as {"kind": "gaussian", "sigma": 0.05}, or set noise.sigma.'
        )
    tensors = {name: torch.from_numpy(values.copy()) for name, values in row.tensors.items()}
    y = tensors.pop("y")
    for name in operator.needs():
        if name not in tensors:
            raise BadRow(f"the operator {operator.kind} needs the column {name}, which this row lacks.")
    for name, values in tensors.items():
        if not values.isfinite().all():
            raise BadRow(f"{name} holds values that are null or not finite.")
    operator.check(tensors)
    x_shape = _with_channel(row.x_shape or operator.unknown_shape(_with_channel(tuple(y.shape))))
    if len(x_shape) != 3 or x_shape[0] > 4 >= x_shape[2]:
        raise BadRow(f"the unknown has the shape {list(x_shape)}. Images are [channels, height, width], in that order.")
    check_unknown(x_shape)
    batched = {name: values[None] for name, values in tensors.items()}
    # The trial image has a high mean and variance, so that both low-pass and high-pass operators respond.
    trial = operator(1 + RowNoise(0, [0], "trial")(torch.empty(1, *x_shape)) / 2, batched)
    if trial.squeeze().shape != y.squeeze().shape:
        raise BadRow(
            f"y_shape is {list(y.shape)}, but {operator.kind} makes {list(trial.shape[1:])} "
            f"of an image of {list(x_shape)}."
        )
    problem = Problem(y.reshape(trial.shape), operator, noise.times(strength), batched, x_shape)
    _check_values(problem, trial)
    return problem


def check_unknown(shape: tuple[int, ...], most_pixels: int = MAX_PIXELS) -> None:
    """A side has its own limit, because operators and networks pad a thin image to many times its size."""
    for count, unit, limit in (
        (math.prod(shape[1:]), "pixels", most_pixels),
        (max(shape[1:]), "pixels on a side", MAX_SIDE),
        (math.prod(shape), "values", 4 * most_pixels),
    ):
        if count > limit:
            raise BadRow(f"the unknown has {count:,} {unit}, and the limit is {limit:,}.")


def _with_channel(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1, *shape) if len(shape) == 2 else shape


def _check_values(problem: Problem, trial: Tensor) -> None:
    y = problem.seen(problem.y)
    if not y.isfinite().all():
        raise BadRow(f"y holds NaN, null or infinite values ({int((~y.isfinite()).sum()):,}). Mask them, or fix them.")
    possible = problem.mean(trial.double().square() + problem.variance(y)).sqrt()
    if problem.mean(y.double().square()).sqrt() > MAX_OVERSHOOT * possible:
        raise BadRow(
            f"y reaches {float(y.abs().max()):g}, far more than {problem.operator.kind} makes of an image on [0, 1]. "
            "Scale it: divide 8-bit values by 255, and counts by peak."
        )


def collate(problems: list[Problem], device: torch.device) -> Problem:
    """Join one-row problems that share a `batch_key` into one batch on the device."""
    first = problems[0]
    tensors = {name: torch.cat([each.tensors[name] for each in problems]).to(device) for name in first.tensors}
    return Problem(
        torch.cat([each.y for each in problems]).to(device), first.operator, first.noise, tensors, first.x_shape
    )
