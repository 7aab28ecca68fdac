"""The baseline: the least ‖y − Ax‖² / 2N + weight × TV(x) over x ≥ 0, with isotropic total variation.

It is found by Chambolle and Pock's primal-dual method. For CT, the dual step is filtered by a ramp, without which
it would take thousands of iterations.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.inverse.operators import Radon
from pipeline.inverse.plain import plain_reconstruction
from pipeline.inverse.problem import Problem

ITERATIONS, STEP = 200, 0.005
"""The step is the primal one times the weight. On tuning slices, more iterations gained under 0.1 dB."""


def _gradient(x: Tensor) -> Tensor:
    return torch.cat([F.pad(x.diff(dim=2), (0, 0, 0, 1)), F.pad(x.diff(dim=3), (0, 1))], dim=1)


def _divergence(field: Tensor) -> Tensor:
    return F.pad(field[:, :1], (0, 0, 1, 0)).diff(dim=2) + F.pad(field[:, 1:], (1, 0)).diff(dim=3)


def _filtered(y: Tensor, response: Tensor) -> Tensor:
    if not response.ndim:
        return y * response
    return torch.fft.irfft(torch.fft.rfft(y, dim=2) * response, y.shape[2], dim=2)


def _metric(problem: Problem) -> Tensor:
    """A filter M with ‖AᵀMA‖ ≤ 1. The coils' sensitivities have a total power of 1."""
    if not isinstance(problem.operator, Radon):
        return torch.tensor(1.0)
    detectors, views = problem.y.shape[2:]
    ramp = (math.pi * torch.fft.rfftfreq(detectors)[:, None] / views).clamp(1 / (views * detectors), 1 / detectors)
    x = torch.randn(1, *problem.x_shape, generator=torch.Generator().manual_seed(0))
    for _ in range(15):
        x = problem.operator.adjoint(_filtered(problem.predict(x / x.norm()), ramp), problem.x_shape, problem.tensors)
    return ramp / (1.05 * x.norm())


def total_variation(problem: Problem, weight: float, iterations: int = ITERATIONS) -> Tensor:
    x = ahead = plain_reconstruction(problem).clamp_min(0)
    step, variance = STEP / weight, problem.noise.sigma**2
    metric, dual, field = _metric(problem) / (2 * step), torch.zeros_like(problem.y), torch.zeros_like(_gradient(x))
    for _ in range(iterations):
        with torch.enable_grad():
            ahead = ahead.detach().requires_grad_()
            predicted = problem.predict(ahead)
        dual = dual + _filtered(predicted.detach() - problem.y - variance * dual, metric / (1 + variance * metric))
        field = field + _gradient(ahead.detach()) / (16 * step)
        field = field / (field[:, :1].hypot(field[:, 1:]) / weight).clamp_min(1)
        before, x = x, (x - step * (torch.autograd.grad(predicted, ahead, dual)[0] - _divergence(field))).clamp_min(0)
        ahead = 2 * x - before
    return x
