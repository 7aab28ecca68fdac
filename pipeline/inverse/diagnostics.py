"""How well a result fits its measurement, and the flags on one that fits poorly or has a size unknown to the prior."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipeline.inverse.operators.base import Shape
from pipeline.inverse.problem import NOISE_FLOOR, Problem, row_sum
from pipeline.networks.prior import PriorConfig

OTHER_SIZE, POOR_FIT, TOO_FAINT = "other_size_than_prior", "poor_fit", "too_faint_for_prior"
DAMAGE_LEFT, DETAIL_AT_RISK = "damage_seen_and_left", "detail_may_be_lost"
MOST_RESIDUAL = 1.5
_UNSEEN_MISFIT = 1.5 / 255
"""An RMS misfit below this, over `Problem.scale`, is rounding, however little noise was declared."""
_ROUNDING = 1e-5
"""A variation of y below this fraction of its size may be that of 32-bit floats."""


class Fit(NamedTuple):
    """Each row's sums over its observed values, (B,). Those of a picture's windows add up."""

    squared_misfit: Tensor
    variance: Tensor
    squared_scale: Tensor

    @classmethod
    def of(cls, problem: Problem, x: Tensor, part: tuple[Any, ...] = (...,)) -> "Fit":
        """`part` is an index into y."""
        terms = problem.misfit(x).square_(), problem.seen(problem.variance(problem.y)), problem.observed
        squared_misfit, variance, count = (row_sum(each[part]).flatten() for each in terms)
        return cls(squared_misfit, variance, count * problem.scale.flatten().square())

    @classmethod
    def total(cls, parts: list["Fit"]) -> "Fit":
        return cls(*(torch.stack(each).sum(dim=0) for each in zip(*parts, strict=True)))

    def residual(self) -> Tensor:
        """See `Problem.residual`."""
        return (self.squared_misfit / self.variance.clamp_min(1e-30)).sqrt()

    def flags(self, x_shape: Shape, card: PriorConfig) -> list[list[str]]:
        """Each row's flags: whether the result fits its measurement poorly, and whether its size suits the prior."""
        poor = self.squared_misfit > (MOST_RESIDUAL**2 * self.variance).maximum(self.squared_scale * _UNSEEN_MISFIT**2)
        size = [] if card.patches or tuple(x_shape[1:]) == card.size else [OTHER_SIZE]
        return [[POOR_FIT] * each + size for each in poor.tolist()]


def row_flags(problem: Problem, x: Tensor, card: PriorConfig) -> list[list[str]]:
    """The flags of measurements in floats, which unlike a picture's file may be in other units than the prior."""
    flags = Fit.of(problem, x).flags(problem.x_shape, card)
    return [own + [TOO_FAINT] * faint for own, faint in zip(flags, _is_too_faint(problem).tolist(), strict=True)]


def _is_too_faint(problem: Problem) -> Tensor:
    """(B,): whether y differs from that of every flat image by more than its noise, but by less than the noise floor.

    Solvers then take all of its contrast for noise, and the result still fits.
    """
    black = problem.predict(problem.blank())
    y, white = (
        problem.seen(each - black) / problem.scale for each in (problem.y, problem.predict(problem.blank() + 1))
    )
    level = row_sum(y * white) / row_sum(white.square()).clamp_min(1e-30)
    contrast = problem.mean((y - level * white).square())
    variance = problem.mean(problem.noise.variance_like(problem.seen(problem.y))) / problem.scale.square()
    least = (MOST_RESIDUAL**2 * variance).maximum(_ROUNDING**2 * problem.mean(y.square()))
    return ((least < contrast) & (contrast < NOISE_FLOOR**2)).flatten()
