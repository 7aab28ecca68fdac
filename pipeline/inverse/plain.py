"""What a measurement shows without a prior. A result is compared with this, and "PSNR before" is its score."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.diffusion.randomness import RowNoise
from pipeline.inverse.problem import Problem, row_norm, row_sum

_PROBE_CELLS, _LEAST_LIKENESS = 4, 0.7
"""y is a picture if, for a random image of so many cells a side, its correlation with that image is this high."""
_MOST_ITERATIONS = 20


def is_picture(problem: Problem) -> bool:
    """Whether the y of a single row is a damaged view of the image, and not a sinogram or k-space of like shape."""
    y, operator, (channels, height, width) = problem.y, problem.operator, problem.x_shape
    if y.ndim != 4 or y.shape[2] > height or y.shape[3] > width or operator.has_plain_reconstruction():
        return False
    if y.shape[1] != channels and not {y.shape[1], channels} <= {1, 3}:
        return False
    if operator.pixelwise or operator.reach(problem.tensors) is not None:
        return True
    cells = torch.special.ndtr(RowNoise(0, [0], "picture")(y.new_empty(1, 1, _PROBE_CELLS, _PROBE_CELLS)))
    image, expected = (F.interpolate(cells, size, mode="bilinear") for size in ((height, width), y.shape[2:]))
    measured = problem.predict(image.repeat(1, channels, 1, 1)) / problem.scale
    one, other = (problem.seen(each - problem.mean(each)) for each in (measured, expected.expand_as(y)))
    return bool(row_sum(one * other) > _LEAST_LIKENESS * row_norm(one) * row_norm(other))


def plain_reconstruction(problem: Problem) -> Tensor | None:
    """(1, C, H, W) for a single row: the operator's own, or else a least-squares fit, or None if A is not linear."""
    if problem.operator.has_plain_reconstruction():
        return problem.plain_reconstruction()
    return _least_squares(problem) if problem.linearity == ["linear"] else None


def _least_squares(problem: Problem) -> Tensor:
    """Conjugate gradients from black (CGLS), stopped when the misfit is the noise's size, before that is amplified."""
    x, direction, before = problem.blank(), problem.blank(), None
    for _ in range(_MOST_ITERATIONS):
        slope = problem.operator.adjoint(problem.misfit(x) / problem.scale.square(), problem.x_shape, problem.tensors)
        size = slope.square().sum()
        if not size > 0:
            break
        direction, before = slope if before is None else slope + size / before * direction, size
        x = x + direction * size / (problem.seen(problem.predict(direction)) / problem.scale).square().sum()
        if problem.residual(x) <= 1:
            break
    return x
