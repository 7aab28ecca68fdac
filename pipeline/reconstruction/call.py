"""The public `reconstruct`."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import BeforeValidator, Field, PositiveInt
from torch import Tensor

from pipeline.errors import BadRow, Refused
from pipeline.inverse.assembly import collate
from pipeline.inverse.calibration import MOST_LEVEL, Calibration, ScoredRow, check_request, measured_share, strata_of
from pipeline.inverse.diagnostics import Fit
from pipeline.inverse.estimators import AnyEstimator, Damage, Estimator
from pipeline.inverse.intervals import Scores, bounds
from pipeline.inverse.noise import AnyNoise, Noise
from pipeline.inverse.operators import AnyOperator, Operator
from pipeline.inverse.solve import solve
from pipeline.inverse.solvers import AnySolver, Solver
from pipeline.loading import load_prior
from pipeline.networks.acceleration.borrowing import Precision, in_batches, optimised_copy, worker_modes
from pipeline.networks.loading import PHOTO
from pipeline.networks.prior import Prior
from pipeline.reconstruction import arrays
from pipeline.reconstruction.arrays import Array
from pipeline.reconstruction.calibrating import BoundCalibration, Examples, naming_calibration
from pipeline.reconstruction.rows import Row, build_row, function_operator, is_batch
from pipeline.settings import Settings, checked
from pipeline.units import ValueRange

Keys = str | Mapping[str, Any]
"""A kind, or a kind with its keys."""


@dataclass(frozen=True, kw_only=True)
class Reconstruction:
    x: Any
    """The images in the prior's units, not clamped: an array or a tensor as `y` is, and a batch if that is one."""
    spread: Any
    """With several `samples`, their standard deviation, like `x`. Otherwise None."""
    draws: Any = None
    """With `keep_draws`, the draws, along an axis of their own before that of the channels."""
    lower: Any = None
    upper: Any = None
    """With `interval`, each value's bounds, like `x`."""
    calibration: BoundCalibration | None = None
    """With `interval`: give this as `calibration` to a later call, which then need not calibrate again."""
    residual: Any
    """The RMS misfit over the RMS noise level: a float, or for a batch a list."""
    details: Any
    """The operator, the noise, the solver's plan and any flags: a dictionary, or for a batch a list."""


def _level_as_gaussian(noise: Any) -> Any:
    if isinstance(noise, Array) and math.prod(noise.shape) == 1:
        noise = noise.item()
    if isinstance(noise, bool) or not isinstance(noise, Real | str | Mapping | Noise | None):
        raise ValueError('it must be one standard deviation, or a noise model such as {"kind": "poisson", "peak": 50}')
    return {"sigma": float(noise)} if isinstance(noise, Real) else noise


class _Arguments(Settings):
    operator: AnyOperator | None
    noise: Annotated[AnyNoise | None, BeforeValidator(_level_as_gaussian)]
    x_shape: Annotated[tuple[PositiveInt, ...], Field(min_length=2, max_length=3)] | None
    solver: AnySolver
    samples: int = Field(ge=1, le=10_000)
    label: str | None = Field(coerce_numbers_to_str=True)
    estimators: tuple[AnyEstimator, ...]
    seed: int = Field(ge=0, lt=2**63)
    ids: tuple[str | int, ...] | None
    precision: Precision
    keep_draws: bool
    interval: float | None = Field(gt=0, le=MOST_LEVEL)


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

    With several `samples`, `keep_draws` adds `draws`. `interval=0.9` adds `lower` and `upper`, which are calibrated on
    `calibration=(y, truth)`, a batch of other measurements with their true images.
    """
    function = operator if callable(operator) and not isinstance(operator, Operator) else None
    if function is None and not isinstance(operator, str | Mapping | Operator | None):
        raise Refused(
            f'operator is a {type(operator).__name__}. Give a kind with its keys, such as {{"kind": "blur", '
            '"sigma": 1.5}, or a function of a batch of images.'
        )
    if not isinstance(prior, Prior | str | os.PathLike):
        raise Refused(f"prior is a {type(prior).__name__}. Give what load_prior returns, or a name such as {PHOTO}.")
    given = checked(
        _Arguments,
        operator=operator if function is None else None,
        noise=noise,
        x_shape=x_shape,
        solver=solver,
        samples=samples,
        label=label,
        estimators=estimators,
        seed=seed,
        ids=ids,
        precision=precision,
        keep_draws=keep_draws,
        interval=interval,
    )
    try:
        check_request(given.samples, given.keep_draws, given.interval, calibration is not None)
    except ValueError as error:
        raise Refused(f"{error}.") from None
    device = y.device if isinstance(y, Tensor) else torch.device("cpu")
    with worker_modes(device):
        loaded = prior if isinstance(prior, Prior) else load_prior(os.fspath(prior))
        units = loaded.card.units
        rows, batched = _rows(y, function, tensors, given, units)
        solve_rows = partial(_solve_rows, optimised_copy(loaded, device, given.precision), device)
        flat = len(given.x_shape or y.shape) == 2
        if calibration is None:
            return _as_given(solve_rows(rows, given, batched), y, batched, flat)
        arguments = {name: getattr(given, name) for name in ("interval", "samples", "solver", "label", "estimators")}
        arguments |= {"prior": loaded.digest(), "operator": function}
        if not isinstance(calibration, BoundCalibration):
            with naming_calibration():
                examples = Examples.of(calibration, tensors)
                calibration = BoundCalibration(_calibrated(examples, function, given, units, solve_rows), arguments)
        calibration.check(arguments)
        factors = []
        for place, row in enumerate(rows):
            with _naming(place, batched):
                factors.append(calibration.calibration.factor(row.stated, measured_share(row.problem)))
        results = list(map(_with_bounds, solve_rows(rows, given, batched), factors))
        return replace(_as_given(results, y, batched, flat), calibration=calibration)


def _solve_rows(
    prior: Prior, device: torch.device, rows: list[Row], given: _Arguments, batched: bool
) -> list[Reconstruction]:
    work, solved = partial(_solve, prior, rows, given, device), dict[int, Reconstruction]()
    for places in _alike(rows):
        for part in in_batches(work, places, math.prod(rows[places[0]].problem.x_shape[1:]), device):
            solved |= part
    for place in range(len(rows)):
        with _naming(place, batched):
            _check_finite(solved[place])
    return [solved[place] for place in range(len(rows))]


def _calibrated(
    examples: Examples,
    function: Any,
    given: _Arguments,
    units: ValueRange,
    solve_rows: Callable[..., list[Reconstruction]],
) -> Calibration:
    assert given.interval
    own = given.model_copy(update={"ids": None, "keep_draws": False})
    rows, _ = _rows(examples.y, function, examples.tensors, own, units)
    strata_of([row.stated for row in rows])  # Refuses too few rows before any is solved.
    truths = examples.truths(len(rows), rows[0].problem.x_shape)
    own = own.model_copy(update={"ids": tuple(f"calibration {place}" for place in range(len(rows)))})
    scored = [
        ScoredRow(row.stated, measured_share(row.problem), Scores.of(*_on_host(result), truth))
        for row, result, truth in zip(rows, solve_rows(rows, own, True), truths, strict=True)
    ]
    return Calibration.of(scored, given.interval)


def _on_host(result: Reconstruction) -> tuple[np.ndarray, np.ndarray]:
    return result.x.cpu().numpy(), result.spread.cpu().numpy()


def _with_bounds(result: Reconstruction, factor: float) -> Reconstruction:
    lower, upper = (torch.from_numpy(each) for each in bounds(*_on_host(result), factor))
    return replace(result, lower=lower, upper=upper)


def _rows(y: Array, function: Any, tensors: Any, given: _Arguments, units: ValueRange) -> tuple[list[Row], bool]:
    """Each row's problem, and whether `y` is a batch."""
    values, operator = arrays.measurement(y), given.operator
    if function is not None:
        operator = function_operator(function, values, given.x_shape, arrays.torch_type(y))
    by_row = isinstance(tensors, list | tuple) and len(tensors) > 0
    stated = [
        Damage(operator, arrays.row_tensors(each), given.noise, values.device)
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
    rows = []
    for place, row in enumerate(values):
        with _naming(place, batched):
            rows.append(build_row(row, stated[place if by_row else 0], given.x_shape, given.estimators, units))
    return rows, batched


@contextmanager
def _naming(place: int, batched: bool) -> Iterator[None]:
    try:
        yield
    except BadRow as error:
        if batched:
            raise BadRow(f"row {place}: {error}") from None
        raise


def _alike(rows: list[Row]) -> list[list[int]]:
    """The places of rows that can be solved together. A plugin's operator need not be hashable."""
    groups: dict[str, list[tuple[object, list[int]]]] = {}
    for place, row in enumerate(rows):
        key, near = row.batch_key(), groups.setdefault(repr(row.problem.noise), [])
        if (places := next((places for other, places in near if other == key), None)) is None:
            near.append((key, places := []))
        places.append(place)
    return [places for near in groups.values() for _, places in near]


def _solve(
    prior: Prior, rows: list[Row], given: _Arguments, device: torch.device, places: Sequence[int]
) -> dict[int, Reconstruction]:
    batch = collate([rows[place].problem for place in places], device)
    ids = [given.ids[place] if given.ids else place for place in places]
    solution = solve(
        prior,
        batch,
        given.solver,
        seed=given.seed,
        ids=ids,
        samples=given.samples,
        label=given.label,
        keep_draws=given.keep_draws,
    )
    flags, residuals = Fit.of(batch, solution.x).flags(batch.x_shape, prior.card), solution.residual.tolist()
    solution = solution.in_units(prior.card.units)
    return {
        place: Reconstruction(
            x=solution.x[index],
            spread=None if solution.spread is None else solution.spread[index],
            draws=None if solution.draws is None else solution.draws[index],
            residual=residuals[index],
            details={
                **rows[place].damage,
                **({"confidence": rows[place].confidences} if rows[place].confidences else {}),
                **({} if given.label is None else {"label": given.label}),
                "solver": solution.details_of(ids[index]),
                "flags": flags[index],
            },
        )
        for index, place in enumerate(places)
    }


def _check_finite(result: Reconstruction) -> None:
    images = (each for each in (result.x, result.spread) if each is not None)
    if not (math.isfinite(result.residual) and all(each.isfinite().all() for each in images)):
        raise BadRow(
            "the result is not finite. Check the operator and the scale of y, or lower the solver's step size."
        )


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
