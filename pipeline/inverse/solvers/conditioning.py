"""Condition a Gaussian belief about the image on the measurement, by conjugate gradients."""

from collections.abc import Callable

import torch
from torch import Tensor

from pipeline.diffusion.denoiser import to_unit_range
from pipeline.diffusion.randomness import NoiseSource
from pipeline.inverse.operators import Downsample, Identity, Mask
from pipeline.inverse.operators.blur import Blur, passed_power
from pipeline.inverse.problem import Problem, row_sum
from pipeline.inverse.spectrum import dct, idct

_CONDITION_LIMIT = 1000.0
_ITERATIONS = 100
_TOLERANCE = 1e-3


def conjugate_gradients(
    multiply: Callable[[Tensor], Tensor],
    target: Tensor,
    tolerance: float,
    preconditioner: Callable[[Tensor], Tensor] = lambda rest: rest,
) -> Tensor:
    """Solve multiply(u) = target for each row, for a positive definite matrix, to this root mean square residual.

    The residual is measured in the norm of the preconditioner, `preconditioner`.
    """
    u, rest, direction = torch.zeros_like(target), target, preconditioner(target)
    size = row_sum(rest * direction)
    enough = tolerance**2 * target[0].numel()
    for _ in range(_ITERATIONS):
        # A row that is done stands still. So stopping changes nothing, and only a CPU can ask without waiting.
        done = size < enough
        if target.is_cpu and not (size >= enough).any():
            break
        product = multiply(direction)
        length = torch.where(done, 0, size / row_sum(direction * product))
        u, rest = u.addcmul(length, direction), rest.addcmul(length, product, value=-1)
        product = preconditioner(rest)
        before, size = size, row_sum(rest * product)
        direction = product.addcmul(torch.where(done, 0, size / before), direction)
    return torch.where(size.isfinite(), u, torch.nan)


def bounded_variance(problem: Problem, signal: Tensor, covariance: Tensor) -> Tensor:
    """The noise's, raised where it is tiny beside |A|² max(C). That bounds the condition number, and so the work."""
    return problem.variance(signal).maximum(problem.gain * covariance.max() / _CONDITION_LIMIT)


def measurement_noise(variance: Tensor, noise: NoiseSource) -> Tensor:
    """A draw of N(0, variance), in whatever shape y has."""
    return variance.sqrt() * noise(variance.reshape(len(variance), -1)).reshape(variance.shape)


def _preconditioner(problem: Problem, mean: Tensor, root: Tensor, variance: Tensor) -> Tensor:
    """Scales each of u's coefficients, so that a matrix that is diagonal in the DCT becomes I. A blur's nearly is."""
    passed: Tensor | float
    if type(problem.operator) is Blur:
        passed = passed_power(problem.operator, problem.tensors, mean)
    elif type(problem.operator) is Identity:
        passed = 1.0
    else:
        return root.new_ones(())
    return (root.square() * passed * problem.mean(1 / variance)).add_(1).rsqrt_()


def _measurement_preconditioner(problem: Problem, power: Tensor, variance: Tensor) -> Callable[[Tensor], Tensor]:
    """Of A C Aᵀ + N, where y is a smaller copy of the image or a part of it, and so has the image's own spectrum."""
    channels, height, width = problem.y.shape[1:]  # A grey y of a colour image has the first component, brightness.
    inverse = 1 / (problem.gain * power[:, :channels, :height, :width] + problem.largest(variance)).clamp_min(1e-30)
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

    It is solved as m + √C u, where (I + √C Aᵀ N⁻¹ A √C) u = √C Aᵀ N⁻¹ (y - A m). For a mask or a
    downsampling it is solved as written, since that matrix has a good preconditioner.
    With `draw`, m and y are each perturbed by their own noise, which turns that mean into a draw around it.
    `y` takes the place of the problem's own.
    """
    with torch.enable_grad():
        x = to_unit_range(mean).requires_grad_()
        predicted = problem.predict(x)
    root = covariance.sqrt() / 2  # On [0, 1], as the operator is.
    # Shot noise is taken from the prediction. Taken from y, it would favour low counts and darken the image.
    variance = bounded_variance(problem, predicted, root**2)
    scale = _preconditioner(problem, mean, root, variance)
    root, own = root * scale, scale.square()

    def forth(u: Tensor) -> Tensor:
        return problem.predict(idct(root * u))

    def back(weighed: Tensor) -> Tensor:
        return root * dct(torch.autograd.grad(predicted, x, problem.seen(weighed), retain_graph=True)[0])

    misfit = (problem.y if y is None else y) - predicted
    if draw is None and type(problem.operator) in (Mask, Downsample):
        inverse = _measurement_preconditioner(problem, root.square().expand_as(mean), variance)
        weights = conjugate_gradients(
            lambda v: problem.seen(forth(back(v)).addcmul_(variance, v)), problem.seen(misfit), tolerance, inverse
        )
        return mean + 2 * idct(root * back(weights))
    target = back(misfit / variance)
    if draw is not None:
        target = target + scale * draw(mean) + back(measurement_noise(variance, draw) / variance)
    u = conjugate_gradients(lambda u: back(forth(u) / variance).addcmul_(own, u), target, tolerance)
    return mean + 2 * idct(root * u)
