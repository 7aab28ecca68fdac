"""A smooth first guess at missing pixels, which a network then improves."""

import torch
import torch.nn.functional as F
from torch import Tensor

_TENSION = 0.5
"""The weight of the squared gradient beside the squared Laplacian. Photographs' spectra lie between the two."""
_ITERATIONS, _MOMENTUM = 12, 0.6


def interpolate_holes(images: Tensor, observed: Tensor) -> Tensor:
    """Fill the pixels where `observed` (B, 1, H, W) is 0, with a thin-plate spline in tension.

    It is found by a fixed number of heavy-ball steps, so a pixel depends on its surroundings only. That is enough for
    scratches and scattered pixels. The middle of a wide hole stays as `_push_pull` has it.
    """
    x, velocity = _push_pull(images, observed), torch.zeros_like(images)
    # The Laplacian's largest eigenvalue is 8.
    rate = (1 - observed.to(images)) * (1.9 * (1 + _MOMENTUM) / (64 + 8 * _TENSION))
    for _ in range(_ITERATIONS):
        curvature = _negative_laplacian(x)
        velocity.mul_(_MOMENTUM).addcmul_(rate, _negative_laplacian(curvature).add_(curvature, alpha=_TENSION))
        x -= velocity
    return x


def _negative_laplacian(x: Tensor) -> Tensor:
    around = F.pad(x, (1, 1, 1, 1), "replicate")
    total = (around[..., :-2, 1:-1] + around[..., 2:, 1:-1]).add_(around[..., 1:-1, :-2]).add_(around[..., 1:-1, 2:])
    return total.neg_().add_(x, alpha=4)


def _push_pull(images: Tensor, observed: Tensor) -> Tensor:
    """Fill holes of any size from a pyramid of means (Gortler et al., 1996)."""
    pyramid = [torch.cat([torch.where(observed > 0, images, 0), observed.to(images)], dim=1)]
    while max(pyramid[-1].shape[2:]) > 1:
        height, width = pyramid[-1].shape[2:]
        pyramid.append(F.avg_pool2d(F.pad(pyramid[-1], (0, width % 2, 0, height % 2)), 2))
    filled = pyramid[-1][:, :-1] / pyramid[-1][:, -1:].clamp_min(1e-20)
    for depth in reversed(range(len(pyramid) - 1)):
        sums, weight = pyramid[depth][:, :-1], pyramid[depth][:, -1:]
        coarse = F.interpolate(filled, scale_factor=2, mode="bilinear")[..., : sums.shape[2], : sums.shape[3]]
        # Two observed pixels are enough for a cell's own mean to stand.
        trust = (weight * (4**depth / 2)).clamp_max(1) if depth else weight
        filled = torch.lerp(coarse, sums / weight.clamp_min(1e-20), trust)
    return filled
