"""What the noise network sees of a picture: a few statistics of each cell of 16 × 16 pixels.

Most are the power in bands of an 8 × 8 DCT, at four levels of a pyramid, so that grain of any size shows (Lebrun, Colom
and Morel, 2015, The Noise Clinic). The others tell texture from noise, which has no direction, no edges and no skew.
"""

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.inverse.spectrum import colour_basis

TILE, CELL = 64, 16
FEATURES, TABLE_FEATURES = 86, 17
LEAST_POWER = 0.2**2
"""In squared levels of 255, as all powers here. It is added before a logarithm is taken."""
_BLOCK, _SCALES = 8, 4
_MOST_REPEATED = 0.95


class Cells(NamedTuple):
    """The first axes count cells, and pictures before that if there are several."""

    features: Tensor
    """(…, FEATURES). It starts with the logarithm of each colour component's power at `noise.FREQUENCIES`."""
    brightness: Tensor
    counts: Tensor
    """False for one flat colour, such as a border or a burnt-out sky, which says nothing of the noise."""


def cells_of(tiles: Tensor) -> Cells:
    """From tiles (N, C, TILE, TILE) on [0, 1], in grey or RGB. Each gives 16 cells, row by row."""
    tiles = tiles.expand(-1, 3, -1, -1)
    planes = (255 * colour_basis(tiles) @ tiles.flatten(2)).reshape(tiles.shape)
    basis, bands = _constants(tiles.device)
    powers, shapes = [], []
    for scale in range(_SCALES):
        # Doubled, a mean of four pixels keeps the power of white noise.
        planes = 2 * F.avg_pool2d(planes, 2) if scale else planes
        blocks = planes.unfold(2, _BLOCK, _BLOCK).unfold(3, _BLOCK, _BLOCK).flatten(4)
        coefficients = blocks @ basis
        power = (coefficients.square() @ bands).movedim(4, 2)
        powers.append(_by_cell(power.flatten(1, 2)).unflatten(1, (3, -1)))
        if not scale:
            quietest = -F.max_pool2d(-(power[:, 0, ::2] + power[:, 0, 1::2]), 2)
        if scale < _SCALES - 1:
            shapes += [_by_cell(_shape(blocks[:, 0], coefficients))]
    fine, half, quarter, eighth = powers
    ordered = torch.cat([quarter[:, :, :2], half[:, :, 1:2], fine[:, :, 1:]], dim=2)
    others = fine[:, :, :1], half[:, :, 0:3:2], half[:, :, 3:4], quarter[:, :, 2:4], eighth[:, :, :4]
    logs = torch.cat([ordered.flatten(1, 2), torch.cat(others, dim=2).flatten(1, 2), quietest], dim=1)
    colour = _by_cell(tiles)
    clipped = _by_cell(((tiles - 0.5).abs() >= 0.5).float()).mean(dim=1, keepdim=True)
    repeated = _by_cell((tiles[:, 1:2] == tiles[:, 1:2].roll(1, dims=3)).float())
    brightness = colour.mean(dim=1, keepdim=True)
    columns = (logs + LEAST_POWER).log(), *shapes, colour, brightness.clamp_min(0).sqrt(), clipped, repeated
    features = torch.cat([*columns, colour.amax(dim=1, keepdim=True) - colour.amin(dim=1, keepdim=True)], dim=1)
    return Cells(features.movedim(1, 3).flatten(0, 2), brightness.flatten(), repeated.flatten() < _MOST_REPEATED)


def table_features(steps: Tensor | None) -> Tensor:
    """(TABLE_FEATURES,) from a JPEG's quantisation steps (2, 8, 8), of brightness and of colour. Zeros for no JPEG."""
    if steps is None:
        return torch.zeros(TABLE_FEATURES)
    by_band = steps.float().clamp_min(1).log().flatten(1) @ _constants(steps.device)[1]
    return torch.cat([by_band.new_ones(1), by_band.flatten() / 3])


def _by_cell(planes: Tensor) -> Tensor:
    """Planes over a tile, at any resolution, with one value for each cell."""
    side, cells = planes.shape[-1], TILE // CELL
    return F.avg_pool2d(planes, side // cells) if side >= cells else F.interpolate(planes, cells)


def _shape(brightness: Tensor, coefficients: Tensor) -> Tensor:
    """Of each block: how much it has one direction, heavy tails and skew, and how its colours follow its brightness."""
    pixels = brightness.unflatten(3, (_BLOCK, _BLOCK))
    one, other = pixels[..., 1:, 1:] - pixels[..., :-1, :-1], pixels[..., 1:, :-1] - pixels[..., :-1, 1:]
    first, second, both, size = (
        each.mean(dim=(3, 4)) for each in (one.square(), other.square(), one * other, one.abs() + other.abs())
    )
    energy = first + second + LEAST_POWER
    centred = brightness - brightness.mean(dim=3, keepdim=True)
    squares = centred.square()
    skew = (squares * centred).mean(dim=3).abs() / (squares.mean(dim=3) + LEAST_POWER) ** 1.5
    norms = (coefficients.square().sum(dim=4) + _BLOCK**2 * LEAST_POWER).sqrt()
    follows = (coefficients[:, 1:] * coefficients[:, :1]).sum(dim=4).abs() / (norms[:, 1:] * norms[:, :1])
    direction = (first - second).hypot(2 * both) / energy
    return torch.cat([torch.stack([direction, size.square() / energy, skew.clamp_max(2)], dim=1), follows], dim=1)


@functools.lru_cache(maxsize=4)
@torch.inference_mode(False)
def _constants(device: torch.device) -> tuple[Tensor, Tensor]:
    """A block's DCT after its mean and slope are taken off, (64, 64), and the weights of its eight bands, (64, 8)."""
    index = torch.arange(_BLOCK, dtype=torch.float32)
    cosines = F.normalize((index.outer(index + 0.5) * math.pi / _BLOCK).cos())
    flat, ramp = cosines[0], F.normalize(index - index.mean(), dim=0)
    plane = torch.stack([torch.kron(flat, flat), torch.kron(flat, ramp), torch.kron(ramp, flat)])
    basis = (torch.eye(_BLOCK**2) - plane.T @ plane) @ torch.kron(cosines, cosines).T
    bands = (index[:, None].hypot(index).round().clamp_max(_BLOCK).reshape(-1, 1) == index + 1).float()
    return basis.to(device), (bands / bands.sum(dim=0)).to(device)
