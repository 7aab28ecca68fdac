"""The kernel of a camera shake, from the blurred picture alone.

From coarse to fine, it alternates between an image with few gradients and the kernel that best blurs that image into
the picture (Anger, Facciolo and Delbracio, Blind Image Deblurring using the l0 Gradient Prior, 2019).
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor
from torch.fft import irfft2, rfft2

from pipeline.inverse.estimators.blur.canvas import Canvas, gradient, laplacian, power, response_of
from pipeline.inverse.estimators.blur.kernels import moments, resampled, soft_focus
from pipeline.inverse.operators.blur import fast_length

_CONTRAST = 0.2
"""The windows are scaled to this standard deviation, to which the prices below refer."""
_STEP, _COARSEST_SIDE, _ROUNDS = 0.72, 5, 5
"""The ratio of one scale to the next, the kernel's side at the first, and the alternations at each."""
_LAST_PRICE, _POLISHING_PRICES, _JUDGING_PRICE = 6e-4, (4e-4, 1.5e-4), 2e-4
_PRICE_OF_NOISE = 2
"""Every price is raised by this many times the noise's variance, or the image would take noise for edges."""
_OWN_WIDTH, _KEPT_WIDTH = 0.5, 0.7
"""A sharp photograph's edges are softer than a step, which is no part of the shake. The searches allow for the first
width, as in a reduced picture. The last refinement allows for the second, as in a camera's own pixels."""
_SMOOTHNESS = 0.06
_STRAY = 0.05
"""A part of the kernel that lies apart is dropped if it has less than this share of the sum."""
_TEXTURE = 0.1
"""Polishing takes the misfit for blurred texture plus this much white noise, and weights each frequency by that."""
_STIFFEST = 30
"""The last weight of half-quadratic splitting."""
_AGREED, _SUBPIXELS = 0.92, 3
"""Two searches agree if their kernels correlate this well, at the best shift in these parts of a pixel."""


class _Manner(NamedTuple):
    ridge: float
    faint: float
    """Parts of the kernel are dropped that are fainter than this share of its peak."""
    growth: float = 2.5
    """The factor on the weight of half-quadratic splitting at each step."""
    polishes: bool = False
    own_width: float = _OWN_WIDTH


_SEARCHES = (
    (4e-3, 1.0, _Manner(0.01, 0.03)),
    (1e-2, 1.25, _Manner(0.05, 0.06)),
    (6e-3, 0.8, _Manner(0.1, 0.06)),
    (1.5e-2, 1.0, _Manner(0.03, 0.04)),
    (8e-3, 1.5, _Manner(0.05, 0.04)),
)
"""Each may end in a local minimum, so they differ: in the first price, in the kernel's side, and in their manner."""
_ROUGH, _FINE = _Manner(0.01, 0.05, polishes=True), _Manner(0.01, 0.04, 1.6, polishes=True, own_width=_KEPT_WIDTH)


def find_shake(windows: Tensor, side: int, noise: float) -> Tensor | None:
    """From grey windows (N, H, W) with this much noise, for a kernel that is expected to fit a square of this side.

    None if no two searches agree.
    """
    scale = _CONTRAST / float(windows.std(dim=(1, 2)).mean().clamp_min(1e-4))
    windows, surcharge = windows * scale, _PRICE_OF_NOISE * (scale * noise) ** 2
    kernels = []
    for price, factor, manner in _SEARCHES:
        kernel = _search(windows, 2 * round(side * factor / 2) + 1, price, _LAST_PRICE + surcharge, manner)
        kernels.append(_alternate(windows, kernel, np.geomspace(*_POLISHING_PRICES, 4) + surcharge, _ROUGH))
    margin = max(map(len, kernels))
    # The cost favours a kernel that is cut short, so it only chooses among those that most searches agree on.
    votes = [sum(_correlation(one, other) >= _AGREED for other in kernels) for one in kernels]
    if max(votes) < 2:
        return None
    agreed = (each for each, count in zip(kernels, votes, strict=True) if count == max(votes))
    best = min(agreed, key=lambda each: _cost(windows, each, margin, _JUDGING_PRICE + surcharge))
    return _alternate(windows, F.pad(best, (3,) * 4), np.geomspace(*_POLISHING_PRICES, 8) + surcharge, _FINE)


def _search(windows: Tensor, side: int, first_price: float, last_price: float, manner: _Manner) -> Tensor:
    count = math.ceil(math.log(_COARSEST_SIDE / side, _STEP)) + 1
    kernel = F.pad(windows.new_ones(1, 1), (_COARSEST_SIDE // 2,) * 4)
    for level, prices in enumerate(np.geomspace(first_price, last_price, count * _ROUNDS).reshape(count, -1)):
        scale, smaller = _STEP ** (count - 1 - level), windows
        if level:
            kernel = resampled(kernel, 1 / _STEP, min(2 * round(side * scale / 2) + 1, side))
        if scale < 1:
            smaller = F.interpolate(windows[None], scale_factor=scale, mode="bicubic", antialias=True)[0]
        kernel = _alternate(smaller, kernel, prices, manner)
    return kernel


def _own_softness(canvas: Canvas, width: float = _OWN_WIDTH) -> Tensor:
    return response_of(soft_focus(width, 0).to(canvas.y), canvas.size).real


def _alternate(windows: Tensor, kernel: Tensor, prices: np.ndarray, manner: _Manner) -> Tensor:
    canvas = Canvas(windows, len(kernel) - 2)
    own = _own_softness(canvas, manner.own_width)
    for index, price in enumerate(prices.tolist()):
        response = response_of(kernel, canvas.size) * own
        canvas.settle(response, 1 if index else 3)
        sharp = _sparse_image(canvas, response, price, manner.growth) * own
        weights = canvas.laplacian / (power(response) + _TEXTURE) if manner.polishes else canvas.laplacian
        spectra = power(sharp).sum(dim=0), (sharp.conj() * rfft2(canvas.y)).sum(dim=0)
        auto, cross = (irfft2(each * weights, canvas.size) for each in spectra)
        kernel = _pruned(_least_squares(auto, cross, kernel, manner.ridge), manner.faint)
    return resampled(kernel, 1, len(kernel), moments(kernel)[0].round())


def _cost(windows: Tensor, kernel: Tensor, margin: int, price: float) -> float:
    """What `_sparse_image` minimises, away from the edges."""
    canvas = Canvas(windows, margin - 2)
    response = response_of(kernel, canvas.size) * _own_softness(canvas)
    canvas.settle(response, 6)
    sharp = _sparse_image(canvas, response, price, _ROUGH.growth)
    edges = gradient(irfft2(sharp, canvas.size)).square().sum(dim=0) > price / 10
    costs = canvas.inside((irfft2(sharp * response, canvas.size) - canvas.y).square() + price * edges)
    return float(F.pad(costs, (-(margin // 3),) * 4).mean())


def _correlation(first: Tensor, second: Tensor) -> float:
    """At the best shift, and between smoothed kernels, since their finest detail is the least sure."""
    size = (fast_length(_SUBPIXELS * (len(first) + len(second))),) * 2
    smoothing = (laplacian(size, first.device) * (-(_SUBPIXELS**2) / 2)).exp()
    finer = (resampled(each, _SUBPIXELS, _SUBPIXELS * len(each)) for each in (first, second))
    one, other = (rfft2(each, size) * smoothing for each in finer)
    across, *own = (irfft2(each, size).max() for each in (one * other.conj(), one * one.conj(), other * other.conj()))
    return float(across / (own[0] * own[1]).sqrt())


def _sparse_image(canvas: Canvas, response: Tensor, price: float, growth: float) -> Tensor:
    """The spectrum of argmin ‖k * x − y‖² + price ‖∇x‖₀, by half-quadratic splitting (Xu et al., 2011)."""
    x, target, passed, weight = canvas.y, response.conj() * rfft2(canvas.y), power(response), 2 * price
    while True:
        edges = gradient(x)
        edges *= torch.addcmul(edges[0].square(), edges[1], edges[1]).gt_(price / weight)
        spectrum = canvas.solve(target, passed, edges, weight)
        if (weight := weight * growth) > _STIFFEST:
            canvas.extend(spectrum * response)
            return spectrum
        x = irfft2(spectrum, canvas.size)


def _least_squares(auto: Tensor, cross: Tensor, start: Tensor, ridge: float) -> Tensor:
    """The smooth kernel without negative values that solves auto * kernel = cross best, by ADMM.

    Both correlations are periodic, with no lag at index 0.
    """
    side = len(start)
    size = (fast_length(2 * side),) * 2

    def lags(correlation: Tensor, reach: int) -> Tensor:
        return correlation.roll((reach, reach), (0, 1))[: 2 * reach + 1, : 2 * reach + 1] / auto[0, 0].clamp_min(1e-9)

    curvature = response_of(lags(auto, side - 1), size).real + ridge + _SMOOTHNESS * laplacian(size, start.device)
    target, weight = rfft2(lags(cross, side // 2), size), curvature.abs().mean() / 2
    inverse = 1 / (curvature.clamp_min(0) + weight)
    kernel, support = (F.pad(each, (0, size[0] - side) * 2) for each in (start, torch.ones_like(start)))
    dual = torch.zeros_like(kernel)
    for _ in range(20):
        free = kernel.lerp(irfft2((target + weight * rfft2(kernel - dual)) * inverse, size), 1.6) + dual
        kernel = free.clamp_min(0) * support
        dual = free - kernel
    return kernel[:side, :side] + 1e-9 * start


def _pruned(kernel: Tensor, faint: float) -> Tensor:
    """A camera's path is one line. The faint haze and the specks around it are noise."""
    around = F.avg_pool2d(kernel[None], 3, 1, 1)[0]
    values = (kernel * (around > faint * around.max()) * (kernel > faint / 6 * kernel.max())).cpu().numpy()
    parts = ndimage.label(values, np.ones((3, 3)))[0]
    sums = np.bincount(parts.ravel(), values.ravel())
    values *= (sums >= min(_STRAY * sums.sum(), sums.max()))[parts]
    return torch.from_numpy(values / values.sum()).to(kernel)
