"""From the arguments of `reconstruct` to one checked problem for each row, with what was left open estimated."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipeline.errors import BadRow, Refused
from pipeline.inverse.assembly import (
    MAX_WHOLE_PIXELS,
    check_tensors,
    checked_problem,
    implied_operator,
    trial_images,
    unknown_shape,
    whole_operator,
)
from pipeline.inverse.calibration import DamageKeys, damage_keys
from pipeline.inverse.estimators import Damage, estimate_with
from pipeline.inverse.estimators.noise import find_noise, median_noise
from pipeline.inverse.noise import Gaussian, Noise
from pipeline.inverse.operators import Chain, Identity, Operator
from pipeline.inverse.operators.base import Shape
from pipeline.inverse.operators.function import Function
from pipeline.inverse.problem import Problem
from pipeline.inverse.repair import Repair, Treatment
from pipeline.inverse.scaling import noise_as_stated
from pipeline.networks.prior import PriorConfig
from pipeline.units import UNIT

_MOST_CHANNELS = 4
"""The estimator of grain knows no picture with more."""
_NORMAL_MEDIAN = 0.6745
_SURE = 0.9


class Row(NamedTuple):
    problem: Problem
    confidences: dict[str, float]
    stated: DamageKeys
    """The operator and the noise before anything was estimated."""
    damage: dict[str, Any]
    """The operator and the noise that are used, in the data's own units, for the result's details."""
    treatment: Treatment | None = None

    def batch_key(self) -> tuple[object, ...]:
        """Rows with equal keys can be solved together."""
        problem = self.problem
        shapes = {name: values.shape for name, values in problem.tensors.items()}
        return problem.operator, problem.noise, problem.x_shape, problem.y.shape, shapes


def image_shape(y_shape: Sequence[int], x_shape: Shape | None) -> Shape:
    """That of a function's unknown: as it is stated, or else that of one row of y."""
    if x_shape is None and not 2 <= len(y_shape) <= 4:
        raise BadRow(f"y has the shape {list(y_shape)}, which is no image's. Give x_shape=(channels, height, width).")
    return x_shape or tuple(y_shape[-3:])


def function_operator(
    function: Callable[[Tensor], Tensor], y: Tensor, x_shape: Shape | None, dtype: torch.dtype
) -> Operator:
    x_shape = image_shape(y.shape, x_shape)
    shape = unknown_shape(Identity(), (), x_shape, MAX_WHOLE_PIXELS)
    return Function.tried(function, trial_images(y, shape, 2), dtype, flat=len(x_shape) == 2)


def maker_of_y(operator: Operator | None) -> Operator:
    """The operator that says which axes y has, and whether it may be complex. In a chain, that is the last."""
    return operator.operators[-1] if isinstance(operator, Chain) else operator or Identity()


def is_batch(y: Tensor, stated: Damage, x_shape: Shape | None) -> bool:
    """With `x_shape`, by what the operator makes of one image. Without it, y is a batch if it has too many axes."""
    if x_shape is None:
        return y.ndim > maker_of_y(stated.operator).y_axes
    operator = _operator(stated)
    check_tensors(operator, stated.tensors)
    images = trial_images(y, unknown_shape(operator, (), x_shape, MAX_WHOLE_PIXELS))
    made = operator(images, {name: values[None].to(y.device) for name, values in stated.tensors.items()})[0]
    return y.ndim > made.ndim or (y.numel() != made.numel() and y[0].squeeze().shape == made.squeeze().shape)


def build_row(y: Tensor, stated: Damage, x_shape: Shape | None, repair: Repair, card: PriorConfig) -> Row:
    estimators, treatment, units = repair.estimators, None, card.units
    if estimators and units != UNIT:
        raise Refused(f"estimators look at pictures on [0, 1], but this prior's range is {units}. Leave them out.")
    if estimators and y.ndim not in (2, 3):
        raise BadRow(f"estimators look at pictures, but y has the shape {list(y.shape)}. Leave them out.")
    if repair.is_default():
        damage, confidences = estimate_with(estimators, _picture(y), stated) if estimators else (stated, {})
    else:
        check_tensors(operator := _operator(stated), stated.tensors)
        treatment = repair.examine_row(y, replace(stated, operator=operator), units)
        damage, confidences = replace(treatment.damage, noise=treatment.noise), {}
    operator = _operator(damage)
    try:
        noise = damage.noise or Gaussian(sigma=0)
        problem = checked_problem(y, operator, noise, damage.tensors, x_shape, MAX_WHOLE_PIXELS, units)
    except BadRow as error:
        if x_shape is None and str(error).startswith("y_shape"):
            raise BadRow(f"{error} Give the unknown's shape as x_shape=(channels, height, width).") from None
        raise
    if damage.noise is None:
        noise, confidences["noise"] = _estimated_noise(problem, photograph=units == UNIT and bool(card.noise.real))
        problem = replace(problem, noise=noise)
        noise = noise_as_stated(problem, operator, units)
    keys = damage_keys(stated.operator or implied_operator(set(stated.tensors)), stated.noise)
    used = {"operator": operator.model_dump(mode="json", exclude_none=True), "noise": noise.model_dump(mode="json")}
    return Row(problem, confidences, keys, used, treatment)


def _operator(damage: Damage) -> Operator:
    """As in an archive, a mask acts last unless the operator says where."""
    operator = damage.operator or implied_operator(set(damage.tensors))
    for name in operator.needs():
        if name not in damage.tensors:
            raise Refused(f'the operator {operator.kind} needs a {name}. Give it as tensors={{"{name}": …}}.')
    members = getattr(operator, "operators", (operator,))
    # A blur with a sigma lists the kernel among its columns, but would pass it over.
    read = {*operator.needs(), *(name for each in members for name in each.columns if name != "kernel")}
    for name in damage.tensors.keys() - read - {"mask"}:
        raise Refused(f'tensors has "{name}", but this {operator.kind} operator would not use it. Leave it out.')
    return whole_operator(replace(damage, operator=operator)) if "mask" in damage.tensors.keys() - read else operator


def _estimated_noise(problem: Problem, photograph: bool) -> tuple[Noise, float]:
    """As in an archive. Where that estimator can measure nothing, as in a tiny picture, a coarser one is used.

    In doubt, and for faint noise, that estimator gives a level that is harmless to a photograph, and not the one that
    it sees. For other data, the coarser one is used then too.
    """
    scale = problem.scale.item()
    y = problem.y[0] / scale
    if problem.operator.has_plain_reconstruction():
        if sigma := _from_differences(y, problem.observed[0]):
            return Gaussian(sigma=sigma * scale), 0.0
    elif y.ndim in (2, 3):
        picture, observed = _picture(y), _picture(problem.observed[0]).all(dim=0)
        if y.ndim == 3 and len(y) <= _MOST_CHANNELS:
            found = find_noise(picture, Damage(problem.operator, {"mask": observed}, None, y.device))
            if found and (own := found.damage.noise):
                some = own != Gaussian(sigma=0)
                if (some or found.confidence) if photograph else (some and found.confidence >= _SURE):
                    return own.times(scale), found.confidence
        if noise := median_noise(picture, observed):
            return noise.times(scale), 0.0
    raise BadRow(
        f"the noise cannot be estimated from y of the shape {list(y.shape)}, since that needs a picture with "
        "neighbouring pixels. Give its standard deviation, such as noise=0.02."
    )


def _from_differences(y: Tensor, observed: Tensor) -> float | None:
    """For a sinogram or k-space: from the median second difference, along the smoother of its last two axes."""
    y = torch.where(observed, y, torch.nan)
    medians = [y.diff(n=2, dim=axis).abs().nanmedian().item() for axis in range(y.ndim)[-2:]]
    return min((each / (_NORMAL_MEDIAN * math.sqrt(6)) for each in medians if each > 0), default=None)


def _picture(values: Tensor) -> Tensor:
    """(C, H, W) on the CPU. What is not observed may have been anything."""
    return values.reshape(-1, *values.shape[-2:]).cpu().nan_to_num(0, 0, 0)
