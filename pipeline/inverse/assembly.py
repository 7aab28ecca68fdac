"""From one row's measurement, operator and tensors to a problem that a solver can take, or to the reason why not."""

import math

import torch
from torch import Tensor

from pipeline.diffusion.randomness import RowNoise
from pipeline.errors import BadRow
from pipeline.inverse.estimators.base import Damage
from pipeline.inverse.noise import Noise
from pipeline.inverse.operators import Chain, Identity, Mask, Operator
from pipeline.inverse.operators.base import Shape, Tensors
from pipeline.inverse.problem import Problem
from pipeline.inverse.scaling import on_unit
from pipeline.units import UNIT, ValueRange

MAX_PIXELS = 2**24
MAX_WHOLE_PIXELS = 2**26
"""The largest picture, in pixels, that is solved in one piece. A stored row has the lower limit."""
MAX_SIDE = 2**16
MAX_OVERSHOOT = 20
"""The largest ratio of y's RMS to that of a bright image's measurement. Intensities on 0 to 255 are far past this."""


def implied_operator(columns: set[str]) -> Operator:
    """Where nothing names an operator, a kernel means blur and a mask means missing pixels."""
    steps = [{"kind": kind} for kind, column in (("blur", "kernel"), ("mask", "mask")) if column in columns]
    return Operator.parse(
        {"kind": "chain", "operators": steps} if len(steps) > 1 else steps[0] if steps else "identity"
    )


def whole_operator(damage: Damage) -> Operator:
    """The operator with a mask in it exactly if the picture has one."""
    own = damage.operator.operators if isinstance(damage.operator, Chain) else (damage.operator,)
    left_out = Identity if "mask" in damage.tensors else Identity | Mask
    steps = [each.stored() for each in own if each and not isinstance(each.stored(), left_out)]
    # A chain may say where the mask acts. Otherwise it marks the damage to the picture as it is.
    if "mask" in damage.tensors and not any(isinstance(each, Mask) for each in steps):
        steps.append(Mask())
    operator = Chain(operators=tuple(steps)) if len(steps) > 1 else steps[0] if steps else Identity()
    operator.check(damage.tensors)
    return operator


def checked_problem(
    y: Tensor,
    operator: Operator,
    noise: Noise,
    tensors: Tensors,
    x_shape: Shape | None,
    most_pixels: int = MAX_PIXELS,
    units: ValueRange = UNIT,
) -> Problem:
    """A batch of one, on the device of `y` and on [0, 1]. The row is in `units`, and its tensors are on the CPU."""
    check_tensors(operator, tensors)
    x_shape = unknown_shape(operator, tuple(y.shape), x_shape, most_pixels)
    batched = {name: values[None].to(y.device) for name, values in tensors.items()}
    trial = operator(trial_images(y, x_shape), batched)
    if trial.squeeze().shape != y.squeeze().shape:
        raise BadRow(
            f"y_shape is {list(y.shape)}, but {operator.kind} makes {list(trial.shape[1:])} "
            f"of an image of {list(x_shape)}."
        )
    stated = Problem(y.reshape(trial.shape), operator, noise, batched, x_shape)
    problem = on_unit(stated, units)
    _check_values(problem, trial if problem is stated else problem.predict(trial_images(y, x_shape)), stated, units)
    return problem


def check_tensors(operator: Operator, tensors: Tensors) -> None:
    for name in operator.needs():
        if name not in tensors:
            raise BadRow(
                f"the operator {operator.kind} needs the column {name}, which this row lacks. "
                f"It counts only beside {name}_shape."
            )
    for name, values in tensors.items():
        if not values.isfinite().all():
            raise BadRow(f"{name} holds values that are null or not finite.")
    operator.check(tensors)


def unknown_shape(operator: Operator, y_shape: Shape, stated: Shape | None, most_pixels: int) -> Shape:
    """(C, H, W), as it is stated or as the operator infers it."""
    x_shape = _with_channel(stated or operator.unknown_shape(_with_channel(y_shape)))
    if len(x_shape) != 3 or x_shape[0] > 4 >= x_shape[2]:
        raise BadRow(f"the unknown has the shape {list(x_shape)}. Images are [channels, height, width], in that order.")
    check_unknown(x_shape, most_pixels)
    return x_shape


def trial_images(like: Tensor, x_shape: Shape, count: int = 1) -> Tensor:
    """They have a high mean and variance, so that both low-pass and high-pass operators respond."""
    return 1 + RowNoise(0, range(count), "trial")(like.new_empty(count, *x_shape)) / 2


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


def _check_values(problem: Problem, trial: Tensor, stated: Problem, units: ValueRange) -> None:
    y = problem.seen(problem.y)
    if not y.isfinite().all():
        raise BadRow(f"y holds NaN, null or infinite values ({int((~y.isfinite()).sum()):,}). Mask them, or fix them.")
    possible = problem.mean(trial.double().square() + problem.variance(y)).sqrt()
    if problem.mean(y.double().square()).sqrt() > MAX_OVERSHOOT * possible:
        scale = "Scale it: divide 8-bit values by 255, and counts by peak. For other units, train a prior with a range."
        raise BadRow(
            f"y reaches {float(stated.seen(stated.y).abs().max()):g}, far more than {problem.operator.kind} makes of "
            f"an image on {units}. {scale if units == UNIT else 'Give it in the units that the prior was trained in.'}"
        )


def collate(problems: list[Problem], device: torch.device) -> Problem:
    """Join one-row problems that share a `batch_key` into one batch on the device."""
    first = problems[0]
    tensors = {name: torch.cat([each.tensors[name] for each in problems]).to(device) for name in first.tensors}
    return Problem(
        torch.cat([each.y for each in problems]).to(device), first.operator, first.noise, tensors, first.x_shape
    )
