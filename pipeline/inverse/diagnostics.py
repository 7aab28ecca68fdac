"""The flags on a result that fits its measurement poorly, or has a size that the prior does not know."""

from torch import Tensor

from pipeline.inverse.problem import Problem
from pipeline.networks.prior import PriorConfig

OTHER_SIZE, POOR_FIT = "other_size_than_prior", "poor_fit"
MOST_RESIDUAL = 1.5
_UNSEEN_MISFIT = 1.5 / 255
"""An RMS misfit below this is rounding, however little noise was declared."""


def fit_flags(problem: Problem, x: Tensor, card: PriorConfig) -> list[list[str]]:
    """Each row's flags: whether the result fits its measurement poorly, and whether its size suits the prior."""
    misfit, noise = (
        problem.mean(each).sqrt().flatten() for each in (problem.misfit(x).square_(), problem.variance(problem.y))
    )
    poor = misfit > (MOST_RESIDUAL * noise).clamp_min(_UNSEEN_MISFIT)
    size = [] if card.patches or tuple(problem.x_shape[1:]) == card.size else [OTHER_SIZE]
    return [[POOR_FIT] * each + size for each in poor.tolist()]
