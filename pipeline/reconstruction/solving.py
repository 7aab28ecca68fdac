"""The checked arguments of `reconstruct`, and solving its rows in batches."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, Field, PositiveInt

from pipeline.errors import BadRow
from pipeline.inverse.assembly import collate
from pipeline.inverse.calibration import MOST_LEVEL
from pipeline.inverse.diagnostics import row_flags
from pipeline.inverse.estimators import AnyEstimator
from pipeline.inverse.noise import AnyNoise, Noise
from pipeline.inverse.operators import AnyOperator
from pipeline.inverse.repair import Kinds, Unsure
from pipeline.inverse.solve import solve
from pipeline.inverse.solvers import AnySolver
from pipeline.networks.acceleration.borrowing import Precision, in_batches
from pipeline.networks.prior import Prior
from pipeline.reconstruction.arrays import Array
from pipeline.reconstruction.rows import Row
from pipeline.settings import Settings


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
    calibration: Any = None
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


class Arguments(Settings):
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
    repair: Kinds
    unsure: Unsure
    keep_grain: float = Field(ge=0, le=1)
    interval: float | None = Field(gt=0, le=MOST_LEVEL)


def solve_rows(
    prior: Prior, device: torch.device, rows: list[Row], given: Arguments, batched: bool
) -> list[Reconstruction]:
    work, solved = partial(_solve, prior, rows, given, device), dict[int, Reconstruction]()
    for places in _alike(rows):
        for part in in_batches(work, places, math.prod(rows[places[0]].problem.x_shape[1:]), device):
            solved |= part
    for place in range(len(rows)):
        with naming_row(place, batched):
            _check_finite(result := solved[place])
        if treatment := rows[place].treatment:
            x = treatment.finished(rows[place].problem, result.x, given.seed, given.ids[place] if given.ids else place)
            solved[place] = replace(result, x=x, details=result.details | treatment.record(result.details["flags"]))
    return [solved[place] for place in range(len(rows))]


@contextmanager
def naming_row(place: int, batched: bool) -> Iterator[None]:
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
    prior: Prior, rows: list[Row], given: Arguments, device: torch.device, places: Sequence[int]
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
    flags, residuals = row_flags(batch, solution.x, prior.card), solution.residual.tolist()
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
