"""Parallel-beam line integrals and their exact transpose.

Each ray is sampled at steps of one pixel, by bilinear interpolation, exactly as `skimage.transform.radon` does it.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

_SAMPLES_AT_ONCE = 2**20
"""Views are taken in groups of about this many samples a row, so that memory does not grow with their number."""
_MOST_MATRIX_SAMPLES = 2**23
"""Up to this many samples, a CPU keeps a sparse matrix of 18 bytes for each, which is about five times as quick."""


def project(x: Tensor, angles: Tensor, detectors: int) -> Tensor:
    """Images (B, C, H, W) to sinograms (B, C, detectors, V), for angles (B, V) in degrees."""
    return _Projection.apply(x, angles, detectors, tuple(x.shape[2:]), False)


def interpolate_back(y: Tensor, angles: Tensor, size: tuple[int, ...]) -> Tensor:
    """For each pixel, the sum over the views of y where its ray lands. The transpose would leave a moiré pattern."""
    detectors, x = y.shape[2], y.new_zeros(*y.shape[:2], *size)
    down, across = (_centred(side, y) for side in size)
    for views in _groups(angles, max(size)):
        cos, sin = (each.flatten(0, 1) for each in _directions(angles[:, views], y))
        place = _normalised(cos * across - sin * down[:, None], detectors)
        profiles = y[..., views].movedim(3, 1).flatten(0, 1)[:, :, None]
        values = F.grid_sample(profiles, torch.stack([place, torch.zeros_like(place)], dim=3), align_corners=False)
        x += values.unflatten(0, (len(y), -1)).sum(dim=1)
    return x


class _Projection(torch.autograd.Function):
    """Each direction is the other's gradient, so autograd stores no samples."""

    @staticmethod
    def forward(
        context: Any, values: Tensor, angles: Tensor, detectors: int, size: tuple[int, ...], transposed: bool
    ) -> Tensor:
        context.arguments = angles, detectors, size, not transposed
        small = angles.shape[1] * detectors**2 <= _MOST_MATRIX_SAMPLES and values.element_size() >= 4
        if values.device.type == "cpu" and small and bool((angles == angles[0]).all()):
            matrix = _matrix(tuple(angles[0].tolist()), detectors, size, values.dtype)
            planes = values.detach().flatten(0, 1).flatten(1).numpy()
            made = torch.from_numpy(np.stack([(matrix.T if transposed else matrix) @ plane for plane in planes]))
            return made.reshape(*values.shape[:2], *(size if transposed else (detectors, -1))).clone()
        groups = list(_groups(angles, detectors))
        if not transposed:
            return torch.cat([_summed(values, angles[:, views], detectors) for views in groups], dim=3)
        x = values.new_zeros(*values.shape[:2], *size).requires_grad_()
        total = torch.zeros_like(x)
        for views in groups:
            with torch.enable_grad():
                total += torch.autograd.grad(_summed(x, angles[:, views], detectors), x, values[..., views])[0]
        return total

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None, None, None, None]:
        return _Projection.apply(slope, *context.arguments), None, None, None, None


def _summed(x: Tensor, angles: Tensor, detectors: int) -> Tensor:
    down, across = _samples(angles, detectors, x)
    grid = torch.stack([_normalised(across, x.shape[3]), _normalised(down, x.shape[2])], dim=4)
    values = F.grid_sample(x, grid.flatten(1, 2), align_corners=False)
    return values.sum(dim=3).unflatten(2, (-1, detectors)).mT


@functools.lru_cache(maxsize=2)
def _matrix(angles: tuple[float, ...], detectors: int, size: tuple[int, ...], dtype: torch.dtype) -> sparse.csr_array:
    """(detectors × views, pixels)."""
    (height, width), views = size, []
    for angle in torch.tensor(angles, dtype=torch.float64):
        down, across = (each[0, 0].numpy() for each in _samples(angle.reshape(1, 1), detectors, angle))
        (rows, by_row), (columns, by_column) = _neighbours(down, height), _neighbours(across, width)
        pixels = (rows[..., None] * width + columns[..., None, :]).ravel()
        weights = (by_row[..., None] * by_column[..., None, :]).ravel()
        starts = np.arange(detectors + 1, dtype=np.int32) * (4 * detectors)
        view = sparse.csr_array((weights, pixels, starts), shape=(detectors, height * width))
        view.eliminate_zeros()
        view.sum_duplicates()
        views.append(view.astype(torch.empty(0, dtype=dtype).numpy().dtype))
    order = np.arange(len(angles) * detectors).reshape(-1, detectors).T.ravel()
    return sparse.vstack(views, format="csr")[order]


def _neighbours(offsets: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """(…, 2): the two pixels around each place on one axis, and their weights, which are 0 outside the image."""
    places = offsets[..., None] + side // 2
    pixels = np.floor(places) + np.arange(2)
    weights = (1 - np.abs(places - pixels)) * ((pixels >= 0) & (pixels < side))
    return pixels.clip(0, side - 1).astype(np.int32), weights


def _samples(angles: Tensor, detectors: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """(B, V, detectors, steps) twice: how many pixels below and to the right of the axis each sample lies."""
    (cos, sin), steps = _directions(angles, like), _centred(detectors, like)
    return cos * steps - sin * steps[:, None], sin * steps + cos * steps[:, None]


def _directions(angles: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    radians = angles.to(like).deg2rad()[..., None, None]
    return radians.cos(), radians.sin()


def _centred(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device) - count // 2


def _normalised(offsets: Tensor, side: int) -> Tensor:
    """From pixels beside index side // 2 to the coordinates of `grid_sample`."""
    return (2 * (offsets + side // 2) + 1) / side - 1


def _groups(angles: Tensor, side: int) -> Iterator[slice]:
    count = max(1, _SAMPLES_AT_ONCE // side**2)
    return (slice(start, start + count) for start in range(0, angles.shape[1], count))
