"""Condition a Gaussian belief about the image on the measurement, by conjugate gradients."""

from collections.abc import Callable

import torch
from torch import Tensor

from pipeline.diffusion.denoiser import per_row, to_unit_range
from pipeline.diffusion.randomness import NoiseSource
from pipeline.inverse.problem import Problem, row_sum
from pipeline.inverse.spectrum import dct, idct

_CONDITION_LIMIT = 1000.0
"""The noise is raised until the linear system's condition number is about this, which bounds the work."""
_ITERATIONS = 100
"""The most iterations of conjugate gradients."""
_TOLERANCE = 1e-3
"""The root mean square residual at which a row is done."""


def conjugate_gradients(
    multiply: Callable[[Tensor], Tensor],
    target: Tensor,
    tolerance: float,
    preconditioner: Callable[[Tensor], Tensor] = lambda rest: rest,
) -> Tensor:
    """Solve multiply(u) = target for each row, for a positive definite matrix, to this root mean square residual.

    The residual is measured in the norm of the preconditioner.
    """
    u, rest, direction = torch.zeros_like(target), target, preconditioner(target)
    size = row_sum(rest * direction)
    enough = tolerance**2 * target[0].numel()
    for _ in range(_ITERATIONS):
        if not _any_left(size, enough):
            break
        # Converged rows are frozen.
        done = size < enough
        product = multiply(direction)
        length = torch.where(done, 0, size / row_sum(direction * product))
        u, rest = u.addcmul(length, direction), rest.addcmul(length, product, value=-1)
        product = preconditioner(rest)
        before, size = size, row_sum(rest * product)
        direction = product.addcmul(torch.where(done, 0, size / before), direction)
    return torch.where(size.isfinite(), u, torch.nan)


def _any_left(size: Tensor, enough: float) -> bool:
    """This waits for a GPU, which costs less than the launches of one needless iteration."""
    return bool((size >= enough).any())


def bounded_variance(problem: Problem, signal: Tensor, covariance: Tensor) -> Tensor:
    """The noise's variance, raised where it is tiny beside |A|² max(C). That bounds the condition number."""
    return problem.variance(signal).maximum(problem.operator_norm_sq * covariance.max() / _CONDITION_LIMIT)


def measurement_noise(variance: Tensor, noise: NoiseSource) -> Tensor:
    """A draw of N(0, variance), in whatever shape y has."""
    return variance.sqrt() * noise(variance.reshape(len(variance), -1)).reshape(variance.shape)


def _is_subsampled(problem: Problem) -> bool:
    """Whether y is a picture with holes, or with fewer pixels than the image."""
    y, (channels, height, width) = problem.y, problem.x_shape
    if problem.operator.has_plain_reconstruction():
        return False
    if y.ndim != 4 or y.shape[1] > channels or y.shape[2] > height or y.shape[3] > width:
        return False
    return y.shape[2:] != (height, width) or problem.operator.observed(y, problem.tensors) is not None


def _image_preconditioner(problem: Problem, root: Tensor, variance: Tensor) -> Tensor:
    """Scales each of u's coefficients, so that a matrix that is diagonal in the DCT becomes I. A blur's nearly is."""
    if problem.transfer is None:
        return root.new_ones(())
    return (root.square() * problem.transfer * per_row(problem.mean(1 / variance).flatten())).add_(1).rsqrt_()


def _measurement_preconditioner(problem: Problem, power: Tensor, variance: Tensor) -> Callable[[Tensor], Tensor]:
    """Nearly inverts A C Aᵀ + N, where y is a smaller copy of the filtered image or a part of it."""
    assert problem.transfer is not None
    power = power * (problem.transfer / problem.transfer.amax(dim=(1, 2, 3), keepdim=True))
    channels, height, width = problem.y.shape[1:]  # A grey y of a colour image has the first component, brightness.
    inverse = 1 / (
        problem.operator_norm_sq * power[:, :channels, :height, :width] + problem.largest(variance)
    ).clamp_min(1e-30)
    return lambda rest: problem.seen(idct(dct(rest).mul_(inverse)))


@torch.no_grad()
def gaussian_posterior_mean(
    problem: Problem,
    mean: Tensor,
    covariance: Tensor,
    draw: NoiseSource | None = None,
    y: Tensor | None = None,
    tolerance: float = _TOLERANCE,
) -> Tensor:
    """m + C Aᵀ (A C Aᵀ + N)⁻¹ (y - A m), for m on [-1, 1] and a C that is diagonal in the DCT.

    It is solved as m + √C u, where (I + √C Aᵀ N⁻¹ A √C) u = √C Aᵀ N⁻¹ (y - A m). Where y has holes
    or fewer pixels it is solved as written, since that matrix has a good preconditioner.
    With `draw`, m and y are each perturbed by their own noise, which turns that mean into a draw around it.
    `y` takes the place of the problem's own.
    """
    with torch.enable_grad():
        x = to_unit_range(mean).requires_grad_()
        predicted = problem.predict(x)
    root = covariance.sqrt() / 2  # On [0, 1], as the operator is.
    # Shot noise is taken from the prediction. Taken from y, it would favour low counts and darken the image.
    variance = bounded_variance(problem, predicted, root**2)
    subsampled = problem.transfer is not None and _is_subsampled(problem)
    scale = root.new_ones(()) if subsampled else _image_preconditioner(problem, root, variance)
    root, own = root * scale, scale.square()

    def A(u: Tensor) -> Tensor:
        return problem.predict(idct(root * u))

    def At(weighted: Tensor) -> Tensor:
        return root * dct(torch.autograd.grad(predicted, x, problem.seen(weighted), retain_graph=True)[0])

    misfit = (problem.y if y is None else y) - predicted
    if draw is None and subsampled:
        inverse = _measurement_preconditioner(problem, root.square().expand_as(mean), variance)
        weights = conjugate_gradients(
            lambda v: problem.seen(A(At(v)).addcmul_(variance, v)), problem.seen(misfit), tolerance, inverse
        )
        return mean + 2 * idct(root * At(weights))
    target = At(misfit / variance)
    if draw is not None:
        target = target + scale * draw(mean) + At(measurement_noise(variance, draw) / variance)
    u = conjugate_gradients(lambda u: At(A(u) / variance).addcmul_(own, u), target, tolerance)
    return mean + 2 * idct(root * u)


@torch.no_grad()
def towards_posterior_mean(problem: Problem, mean: Tensor, variance_of_x: float, steps: int) -> Tensor:
    """So many steps of conjugate gradients from `mean` to what `gaussian_posterior_mean` gives for a white covariance.

    The work is bounded without raising the noise, which would cost an ill-conditioned operator its fine detail.
    """
    with torch.enable_grad():
        x = to_unit_range(mean).requires_grad_()
        predicted = problem.predict(x)
    variance, precision = problem.variance(predicted), 4 / variance_of_x
    inverse = _image_preconditioner(problem, mean.new_full((), precision**-0.5), variance).square()

    def back(values: Tensor) -> Tensor:
        return dct(torch.autograd.grad(predicted, x, problem.seen(values) / variance, retain_graph=True)[0])

    rest = back(problem.y - predicted)
    change, direction, size = torch.zeros_like(mean), torch.zeros_like(mean), row_sum(torch.ones_like(mean))
    for step in range(steps):
        before, size = size, row_sum(rest.square() * inverse).clamp_min(1e-30)
        direction = inverse * rest + size / before * direction
        measured = problem.seen(problem.predict(idct(direction)))
        curvature = per_row(row_sum(measured.square() / variance).flatten()) + precision * row_sum(direction.square())
        length = row_sum(rest * direction) / curvature.clamp_min(1e-30)
        change += length * direction
        if step < steps - 1:
            rest = rest - length * (back(measured) + precision * direction)
    return mean + 2 * idct(change)
