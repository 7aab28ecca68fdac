"""From a problem in the data's own units to the same problem for u on [0, 1], where x = low + width × u.

If A(low + width × u) = A(low) + width × A(u), as for any linear A, the operator stays, with all that it declares to
solvers, and y becomes (y − A(low)) / width. Otherwise y stays, and the operator is given its own units.
"""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from pipeline.diffusion.randomness import RowNoise
from pipeline.inverse.noise import Noise
from pipeline.inverse.operators import Chain, Identity, Operator, Rescale
from pipeline.inverse.operators.base import Shape, Tensors
from pipeline.inverse.problem import Problem
from pipeline.units import UNIT, ValueRange

_TOLERANCE = 1e-4


class _InOwnUnits(Operator):
    """An operator of the data's own units, for images on [0, 1]. It has no registered kind."""

    operator: Operator
    units: ValueRange

    def __call__(self, x: Tensor, tensors: Tensors) -> Tensor:
        return self.operator(self.units.from_unit(x), tensors)

    def needs(self) -> tuple[str, ...]:
        return self.operator.needs()

    def linear(self) -> bool | None:
        return False if self.units.low else self.operator.linear()

    def reach(self, tensors: Tensors) -> int | None:
        return self.operator.reach(tensors)

    def unknown_shape(self, y_shape: Shape) -> Shape:
        return self.operator.unknown_shape(y_shape)

    def observed(self, y: Tensor, tensors: Tensors) -> Tensor | None:
        return self.operator.observed(y, tensors)

    def runs(self) -> int:
        return self.operator.runs()


class _OnUnit(Noise):
    """Noise that depends on a signal in the data's own units, for that signal on [0, 1]. It has no registered kind."""

    noise: Noise
    units: ValueRange

    def variance(self, y: Tensor) -> Tensor:
        return self.noise.variance(self.units.from_unit(y)) / self.units.width / self.units.width

    def times(self, factor: float) -> Self:
        return self.model_copy(update={"noise": self.noise.times(factor)})


@torch.no_grad()
def on_unit(stated: Problem, units: ValueRange) -> Problem:
    """One row's problem, for a prior with this range. `units.from_unit` turns its solution into that of `stated`."""
    operator, units = _without_rescale(stated.operator, units)
    problem = stated if operator is stated.operator else replace(stated, operator=operator)
    if gaussian := problem.noise.as_gaussian():
        operator, of_y = _before_rescale(operator)
        if operator is not problem.operator:
            problem = replace(
                problem, y=of_y.to_unit(problem.y), operator=operator, noise=gaussian.times(1 / of_y.width)
            )
    if units == UNIT:
        return problem
    offset = problem.predict(problem.blank() + units.low)
    noise = _noise_on_unit(problem, offset, units)
    if noise is None or not (operator.linear() or _commutes(problem, offset, units)):
        return replace(problem, operator=_InOwnUnits(kind=operator.kind, operator=operator, units=units))
    return replace(problem, y=(problem.y - offset) / units.width, noise=noise)


def noise_as_stated(problem: Problem, stated: Operator, units: ValueRange) -> Noise:
    """In the units of the user's y: the noise that was estimated for a problem which `on_unit` gave."""
    gaussian = problem.noise.as_gaussian()
    if gaussian is None:
        return problem.noise
    operator, units = _without_rescale(stated, units)
    width = 1 if isinstance(problem.operator, _InOwnUnits) else units.width
    return gaussian.times(width * _before_rescale(operator)[1].width)


def as_intensities(problem: Problem) -> Tensor:
    """The y of a single row on [0, 1], where it is a picture. It is black where it is missing."""
    if isinstance(problem.operator, _InOwnUnits):
        black, white = (problem.mean(problem.predict(problem.blank() + level)) for level in (0, 1))
        if (white - black).abs() > 0:
            return problem.seen((problem.y - black) / (white - black))
    # A kernel that sums to about 1 leaves y a picture on [0, 1], a little darker or brighter.
    scale = problem.scale.item()
    return problem.seen(problem.y) / (1 if 1 / 2 <= scale <= 2 else scale)


def _without_rescale(operator: Operator, units: ValueRange) -> tuple[Operator, ValueRange]:
    """A leading `rescale` only changes the range, so the operator behind it is solved as if it stood alone."""
    first, *rest = operator.operators if isinstance(operator, Chain) else (operator,)
    if not isinstance(first, Rescale):
        return operator, units
    return _without_rescale(_chained(rest), _rescaled(units, first))


def _before_rescale(operator: Operator) -> tuple[Operator, ValueRange]:
    """A closing `rescale` only changes the units of y. The range is what it makes of 0 and 1."""
    *rest, last = operator.operators if isinstance(operator, Chain) else (operator,)
    if not isinstance(last, Rescale):
        return operator, UNIT
    before, units = _before_rescale(_chained(rest))
    return before, _rescaled(units, last)


def _chained(operators: list[Operator]) -> Operator:
    return Chain(operators=tuple(operators)) if len(operators) > 1 else operators[0] if operators else Identity()


def _rescaled(units: ValueRange, rescale: Rescale) -> ValueRange:
    return ValueRange(*(rescale.slope * each + rescale.intercept for each in units))


def _commutes(problem: Problem, offset: Tensor, units: ValueRange) -> bool:
    """A white image is tried as well as a random one, which a blur would keep from ever saturating."""
    blank = problem.blank()
    for u in (torch.special.ndtr(RowNoise(0, [0], "probe")(blank)), blank + 1):
        own = problem.seen((problem.predict(units.from_unit(u)) - offset) / units.width).double()
        if not (own - problem.seen(problem.predict(u))).norm() <= _TOLERANCE * own.norm():
            return False
    return True


def _noise_on_unit(problem: Problem, offset: Tensor, units: ValueRange) -> Noise | None:
    """None if it depends on the signal, and the offset differs from one value of y to the next."""
    if gaussian := problem.noise.as_gaussian():
        return gaussian.times(1 / units.width)
    for level in (units.low, 0.0):
        if problem.seen(offset - level).abs().max() <= _TOLERANCE * units.width:
            return _OnUnit(kind=problem.noise.kind, noise=problem.noise, units=ValueRange(level, level + units.width))
    return None
