"""The public `reconstruct`."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipeline.errors import BadRow, Refused
from pipeline.inverse.calibration import check_request
from pipeline.inverse.estimators import Damage, Estimator
from pipeline.inverse.noise import Noise
from pipeline.inverse.operators import Operator
from pipeline.inverse.repair import Repair
from pipeline.inverse.solvers import Solver
from pipeline.loading import load_prior
from pipeline.networks.acceleration.borrowing import optimised_copy, worker_modes
from pipeline.networks.loading import PHOTO
from pipeline.networks.prior import Prior, PriorConfig
from pipeline.reconstruction import arrays
from pipeline.reconstruction.arrays import Array
from pipeline.reconstruction.calibrating import BoundCalibration, Examples, naming_calibration, with_bounds
from pipeline.reconstruction.rows import Row, build_row, function_operator, image_shape, is_batch, maker_of_y
from pipeline.reconstruction.solving import Arguments, Reconstruction, naming_row, solve_rows
from pipeline.settings import checked

Keys = str | Mapping[str, Any]
"""A kind, or a kind with its keys."""


def reconstruct(
    y: Array,
    operator: Keys | Operator | Callable[[Tensor], Tensor] | None = None,
    noise: float | Keys | Noise | None = None,
    prior: Prior | str | os.PathLike[str] = PHOTO,
    *,
    x_shape: Sequence[int] | None = None,
    tensors: Mapping[str, Array] | Sequence[Mapping[str, Array]] | None = None,
    solver: Keys | Solver = "auto",
    samples: int = 1,
    label: str | int | None = None,
    estimators: Sequence[Keys | Estimator] = (),
    repair: str | Sequence[str] = ("noise",),
    unsure: str = "leave",
    keep_grain: float = 0.0,
    seed: int = 0,
    ids: Sequence[str | int] | None = None,
    precision: str = "auto",
    keep_draws: bool = False,
    interval: float | None = None,
    calibration: tuple[Any, ...] | BoundCalibration | None = None,
) -> Reconstruction:
    """Find the image x of a measurement y = operator(x) + noise, in this process and on the device of `y`.

    `y` is an array or a tensor of floats, channels first, batched or not. `operator` is a kind, its keys, or a
    differentiable function of a batch of images. `noise` is a standard deviation or a noise model, and by default is
    estimated. The result has `x`, of the same sort as `y`, and `spread`, `residual` and `details`.
    In a photograph, `repair="all"` also finds dust, blur and fading.

    With several `samples`, `keep_draws` adds `draws`. `interval=0.9` adds `lower` and `upper`, which are calibrated on
    `calibration=(y, truth)`, a batch of other measurements with their true images.
    """
    function = _function(operator)
    if not isinstance(prior, Prior | str | os.PathLike):
        raise Refused(f"prior is a {type(prior).__name__}. Give what load_prior returns, or a name such as {PHOTO}.")
    given = checked(
        Arguments,
        operator=operator if function is None else None,
        noise=noise,
        x_shape=x_shape,
        solver=solver,
        samples=samples,
        label=label,
        estimators=estimators,
        repair=repair,
        unsure=unsure,
        keep_grain=keep_grain,
        seed=seed,
        ids=ids,
        precision=precision,
        keep_draws=keep_draws,
        interval=interval,
    )
    try:
        check_request(given.samples, given.keep_draws, given.interval, calibration is not None)
        Repair(given.repair, keep_grain=given.keep_grain).check_uncertainty(given.interval, given.keep_draws)
    except ValueError as error:
        raise Refused(f"{error}.") from None
    device = y.device if isinstance(y, Tensor) else torch.device("cpu")
    with worker_modes(device):
        loaded = prior if isinstance(prior, Prior) else load_prior(os.fspath(prior))
        card = loaded.card
        rows, batched = _rows(y, function, tensors, given, card)
        solved = partial(solve_rows, optimised_copy(loaded, device, given.precision), device)
        flat = len(given.x_shape or y.shape) == 2
        if calibration is None:
            return _as_given(solved(rows, given, batched), y, batched, flat)
        arguments = {name: getattr(given, name) for name in ("interval", "samples", "solver", "label", "estimators")}
        arguments |= {"prior": loaded.digest(), "operator": function}
        if not isinstance(calibration, BoundCalibration):
            with naming_calibration():
                examples = Examples.of(calibration, tensors)
                known, _ = _rows(examples.y, function, examples.tensors, given.model_copy(update={"ids": None}), card)
                calibration = BoundCalibration(examples.calibrated(known, given, card.units, solved), arguments)
        factors = calibration.factors(rows, arguments, batched)
        results = list(map(with_bounds, solved(rows, given, batched), factors))
        return replace(_as_given(results, y, batched, flat), calibration=calibration)


def _function(operator: Any) -> Callable[[Tensor], Tensor] | None:
    """`operator` if it is a function, and None if it is a kind."""
    if isinstance(operator, type):
        raise Refused(f"operator is the class {operator.__name__}. Give an instance of it.")
    for name, value in operator.items() if isinstance(operator, Mapping) else ():
        if isinstance(value, Array) and value.ndim > 1:
            raise Refused(f'operator.{name} is an array. Give it apart, as tensors={{"{name}": …}}.')
    if isinstance(operator, str | Mapping | Operator | None):
        return None
    if not callable(operator):
        raise Refused(
            f'operator is a {type(operator).__name__}. Give a kind with its keys, such as {{"kind": "blur", '
            '"sigma": 1.5}, or a function of a batch of images.'
        )
    return operator


def _rows(y: Array, function: Any, tensors: Any, given: Arguments, card: PriorConfig) -> tuple[list[Row], bool]:
    """Each row's problem, and whether `y` is a batch."""
    if function is not None and isinstance(y, Array) and "complex" in str(y.dtype):
        given = given.model_copy(update={"x_shape": image_shape(y.shape, given.x_shape)})
        y, function = arrays.in_pairs(y), partial(_measured_in_pairs, function)
    operator, last = given.operator, maker_of_y(given.operator)
    values = arrays.measurement(arrays.in_parts(y, last.y_axes) if "y" in last.complex_columns else y)
    if function is not None:
        operator = function_operator(function, values, given.x_shape, arrays.torch_type(y))
    by_row = isinstance(tensors, list | tuple) and len(tensors) > 0
    stated = [
        Damage(operator, arrays.row_tensors(each, last.complex_columns), given.noise, values.device)
        for each in (tensors if by_row else [{} if tensors is None else tensors])
    ]
    batched = is_batch(values, stated[0], given.x_shape)
    values = values if batched else values[None]
    for name, listed in (("ids", given.ids), ("tensors", stated if by_row else None)):
        if listed is not None and len(listed) != len(values):
            has = f"a batch of {len(values)}" if batched else "one measurement"
            raise Refused(f"{name} is a list of {len(listed)}, but y is {has}. Give one for each row.")
    if given.ids and len(set(map(str, given.ids))) < len(given.ids):
        raise Refused("ids names a row twice. Give each row an id of its own.")
    rows, repair = [], Repair(given.repair, 1.0, given.keep_grain, given.estimators, given.unsure)
    for place, row in enumerate(values):
        with naming_row(place, batched):
            rows.append(build_row(row, stated[place if by_row else 0], given.x_shape, repair, card))
    return rows, batched


def _measured_in_pairs(function: Callable[[Tensor], Tensor], images: Tensor) -> Any:
    return arrays.in_pairs(function(images))


def _as_given(results: list[Reconstruction], y: Array, batched: bool, flat: bool) -> Reconstruction:
    """One result, in the sort of `y`. A `flat` image was given without an axis of channels, and gets none."""
    if len({each.x.shape for each in results}) > 1:
        raise BadRow("the rows' unknowns differ in shape, so they make no batch. Reconstruct them one by one.")

    def joined(images: list[Tensor]) -> Any:
        whole = (torch.stack(images).squeeze(-3) if flat else torch.stack(images)).to(results[0].x.device)
        return arrays.like(y, whole if batched else whole[0])

    names = (name for name in ("x", "spread", "draws", "lower", "upper") if getattr(results[0], name) is not None)
    images = {name: joined([getattr(each, name) for each in results]) for name in names}
    if not batched:
        return replace(results[0], **images)
    residuals, details = [each.residual for each in results], [each.details for each in results]
    return replace(results[0], **images, residual=residuals, details=details)
