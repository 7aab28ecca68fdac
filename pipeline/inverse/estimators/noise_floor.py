"""The noise in a picture, measured where the picture is flattest. That is exact for white noise.

It is cut into 8 × 8 blocks, and each block's DCT into two interleaved halves. One half and the block's neighbours say
how flat it is, and the other half is measured. So blocks are not chosen for having had little noise by chance.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.inverse.noise import BANDS, Gaussian, Grain
from pipeline.inverse.spectrum import dct

_SIDE = 8
_MOST_SIDE = 2048
"""Where few blocks are whole, a central part of at most this side is measured."""
_FLATTEST, _FEWEST, _MOST = 0.03, 24, 40_000
"""The fraction of the blocks that is measured, the fewest to measure, and the most to choose from."""
_OFFSETS = ((3, 5), (7, 1), (5, 3), (1, 7))
"""Where the grids of blocks start. None is JPEG's own grid, since the edges of its blocks are noise too."""
_MOST_REPEATED = 0.7
_LITTLE_CLIPPED, _MOST_CLIPPED = 0.35, 0.75
"""Fractions of a block's channel. Noise on pure black has half clipped. Past the second, the channel is left out."""
_SCATTERED = 0.08
"""Pixels that noise has clipped adjoin by chance alone, or this much more often. Those of white paper form runs."""
_WHITE = 1.6
"""Noise counts as white if its middle frequencies have at most this many times the power of its highest.
Fine grain falls off in the last band alone, so that one is tested by itself too."""
_EVEN, _UNEVEN = 0.4, 0.58
"""The spread of flat blocks' power, over its mean. Noise alone has 0.3, and most textures above 0.5."""
_COLOURED = 0.3
"""Above this ratio of power in colour to power in brightness, the signal counts as grain and not as texture."""
_SYMMETRIC, _LOPSIDED = 0.35, 0.55
"""The skewness of flat blocks' pixels. Noise has next to none, and small print about 1."""
_MOST_GREY_GRAIN = 0.15
"""Grey grain above this standard deviation is taken for bold print, whose white paper looks like clipped noise."""
_BUSY = 1.2
"""The factor on the grain's level, since flat blocks understate the compression noise in detailed areas."""
_DARK, _BRIGHT = 0.2, 0.8

Cut = Callable[[slice, slice], tuple[Tensor, Tensor]]
"""Gives these rows and columns of a picture as floats (C, H, W) on the device, and which of their pixels count."""

_K = torch.arange(_SIDE)
_BAND = (_K[:, None].float().hypot(_K.float()).round().long().clamp_max(BANDS) - 1).flatten()
_HALF = ((_K[:, None] + _K // 2) % 2).flatten() == 1


class _Blocks(NamedTuple):
    power: Tensor
    """(N, C, 64), or NaN where too much is clipped."""
    around: Tensor
    """The neighbours' mean power."""
    brightness: Tensor
    skewness: Tensor
    """Each block's mean skewness over its unclipped channels, or NaN if all are clipped."""
    whole: Tensor
    """Whether all of it is observed."""
    flat_colour: Tensor
    """Whether most of its pixels repeat the one beside them, as those with noise do not."""
    lacks_channel: Tensor
    """Whether a channel is left out, since nearly all of it is clipped."""
    clipped: Tensor
    """The fraction of the other channels that is clipped."""

    def where(self, chosen: Tensor) -> "_Blocks":
        return _Blocks(*(each[chosen] for each in self))


def noise_floor(cut: Cut, height: int, width: int) -> tuple[Gaussian | Grain, float]:
    """The noise as measured, and how far it looks like noise: 0 also where nothing could be measured."""
    parts = [_blocks(*cut(*region)) for region in _regions(height, width)]
    if not parts:
        return Gaussian(sigma=0), 0.0
    every = _Blocks(*map(torch.cat, zip(*parts, strict=True)))
    if every.whole.float().mean() < 0.1:
        sigma = _from_pairs(
            *cut(*(slice(max(0, side - _MOST_SIDE) // 2, (side + _MOST_SIDE) // 2) for side in (height, width)))
        )
        return Gaussian(sigma=sigma), float(sigma > 0)
    blocks = every.where(every.whole & ~every.flat_colour & every.power.isfinite().flatten(1).all(dim=1))
    # Drawings and documents are mostly flat colour, and what is left of them is edges.
    if len(blocks.power) < max(_FEWEST, 0.25 * every.whole.sum().item()):
        return Gaussian(sigma=0), 0.0
    noise, confidence = _measure(blocks)
    # Prints and JPEGs have less grain near black and white, so the mid-tones count if what they hold is grain.
    middle = blocks.where((blocks.brightness > _DARK) & (blocks.brightness < _BRIGHT))
    if isinstance(noise, Grain) and len(middle.power) >= max(_FEWEST, 0.2 * len(blocks.power)):
        other, other_confidence = _measure(middle)
        if other_confidence == 1 and (confidence < 1 or other.sigma > 1.2 * noise.sigma):
            noise, confidence = other, other_confidence
    return noise, confidence


def _regions(height: int, width: int) -> list[tuple[slice, slice]]:
    """Several grids over a small picture, and evenly spread strips of a large one."""
    blocks = (height // _SIDE) * (width // _SIDE)
    if min(height, width) < 3 * _SIDE:
        return []
    if blocks <= _MOST:
        return [(slice(top, None), slice(left, None)) for top, left in _OFFSETS[: _MOST // blocks]]
    strip, (top, left) = 8 * _SIDE, _OFFSETS[0]
    return [
        (slice(row, row + strip), slice(left, None)) for row in range(top, height - _SIDE, strip * (blocks // _MOST))
    ]


def _cut(planes: Tensor) -> Tensor:
    """(rows, columns, C, 8, 8)."""
    return planes.unfold(1, _SIDE, _SIDE).unfold(2, _SIDE, _SIDE).movedim(0, 2)


def _blocks(y: Tensor, observed: Tensor) -> _Blocks:
    blocks, whole = _cut(y).contiguous(), _cut(observed[None]).flatten(2).all(dim=2)
    clipped = ((blocks == 0) | (blocks == 1)).flatten(3).float().mean(dim=3)
    live = clipped <= _MOST_CLIPPED
    share = live.float().mean(dim=2)
    repeats = (blocks[..., 1:] == blocks[..., :-1]).flatten(3).float().mean(dim=3)
    repeated, by_chance, cut_off = ((each * live).mean(dim=2) / share for each in (repeats, clipped**2, clipped))
    usable = (clipped <= _LITTLE_CLIPPED).any(dim=2) | (repeated - by_chance <= _SCATTERED)
    # The channels that are left stand in for those that are clipped throughout.
    scale = torch.where(usable[..., None], live * (_variance_left(clipped) * share[..., None]).rsqrt(), torch.nan)
    centred = (blocks - blocks.mean(dim=(3, 4), keepdim=True)) * scale[..., None, None]
    power = dct(centred.flatten(0, 1)).square().flatten(2)
    energy = torch.where(whole, power.mean(dim=(1, 2)).reshape(whole.shape), torch.nan)
    beside = F.pad(energy, (1, 1, 1, 1), value=torch.nan)
    around = torch.stack([beside[:-2, 1:-1], beside[2:, 1:-1], beside[1:-1, :-2], beside[1:-1, 2:]]).nanmean(dim=0)
    skewness = centred.pow(3).mean(dim=(3, 4)) / centred.square().mean(dim=(3, 4)) ** 1.5
    skewness = skewness.where(clipped == 0, torch.nan).nanmean(dim=2)
    columns = around.where(around.isfinite(), energy), blocks.mean(dim=(2, 3, 4)), skewness
    return _Blocks(
        power, *(each.flatten() for each in (*columns, whole, repeated > _MOST_REPEATED, share < 1, cut_off))
    )


def _variance_left(clipped: Tensor) -> Tensor:
    """The variance of a standard normal when this fraction of it is clipped at one end."""
    fraction = clipped.clamp(1e-6, _MOST_CLIPPED)
    edge = torch.special.ndtri(fraction)
    density = (-edge.square() / 2).exp() / math.sqrt(2 * math.pi)
    return fraction * edge**2 + (1 - fraction) + edge * density - (fraction * edge + density) ** 2


def _measure(blocks: _Blocks) -> tuple[Gaussian | Grain, float]:
    """The floor of these blocks' power, and how far it looks like noise and not like texture, from 0 to 1."""
    count, measured = max(_FEWEST, round(_FLATTEST * len(blocks.power))), torch.zeros_like(blocks.power[0])
    bands, one_half = _BAND.to(measured.device), _HALF.to(measured.device)

    def flattest(half: Tensor) -> Tensor:
        # Clipping makes a block's two halves alike, so its neighbours have to say more of how flat it is.
        own = blocks.power[:, :, half].mean(dim=(1, 2))
        rank = own.lerp(blocks.around, (blocks.clipped / _LITTLE_CLIPPED).clamp_max(1)) + blocks.around
        return rank.topk(count, largest=False).indices

    for half in (one_half, ~one_half):
        found = blocks.power[flattest(~half)][:, :, half]
        # Drop outliers: a block with an edge can look flat in the half of the coefficients that ranked it.
        energy = found.mean(dim=(1, 2))
        measured[:, half] = found[energy <= 3 * energy.median()].mean(dim=0)
    power = torch.stack([measured[:, band == bands].mean(dim=1) for band in range(BANDS)], dim=1).clamp_min(1e-14)
    flat = blocks.where(flattest(bands >= 0))
    # A few blocks that escaped clipping by chance say nothing.
    skewness = flat.skewness.nan_to_num(0).median().abs()
    symmetry = ((_LOPSIDED - skewness) / (_LOPSIDED - _SYMMETRIC)).clamp(0, 1).item()
    lacks_channel = flat.lacks_channel.float().mean() >= 0.5
    if lacks_channel and power[0, 2:4].mean() <= _WHITE * power[0, 5:].mean():
        return Gaussian(sigma=power[0, 4:].mean().sqrt().item()), symmetry
    level = max(power[:, 2:4].mean().item(), power[0, 5:].mean().item()) <= _WHITE * power[:, 5:].mean()
    if level and power[:, 4:6].mean() <= _WHITE * power[:, -1].mean():
        return Gaussian(sigma=power[:, 4:].mean().sqrt().item()), symmetry
    middle = (bands >= 1) & (bands <= 3)
    energy = (flat.power[:, 0, middle] / power[0, bands[middle]]).mean(dim=1)
    confidence = ((_UNEVEN - energy.std() / energy.mean()) / (_UNEVEN - _EVEN)).clamp(0, 1).item()
    # Without one of its channels, any texture has colour.
    coloured = len(power) > 1 and not lacks_channel and power[1:, 1].mean() > _COLOURED * power[0, 1]
    # The picture's own shading is in the lowest band. Grain's power levels off there, as a Gaussian blur's does.
    power[:, 0] = power[:, 0].minimum(power[:, 1] * (power[:, 1] / power[:, 2]).clamp(1, 2) ** 0.6)
    mean = power[:, bands.clamp_min(0)].mean()
    confidence *= mean.item() <= _MOST_GREY_GRAIN**2
    shape = tuple(tuple(float(f"{each:.3g}") for each in component) for component in (power / mean).tolist())
    return Grain(sigma=_BUSY * mean.sqrt().item(), spectrum=shape), symmetry * (1.0 if coloured else confidence)


def _from_pairs(y: Tensor, observed: Tensor) -> float:
    """Estimate white noise where few blocks are whole, from horizontal differences where vertical ones are least."""
    means = []
    for axis in (1, 2):
        both = (observed[None].float().diff(dim=axis) == 0) & observed[None].narrow(axis, 1, y.shape[axis] - 1)
        squares = torch.where(both, y.diff(dim=axis).square().mean(dim=0) / 2, 0)
        sums = F.avg_pool2d(torch.cat([squares, both])[:, : y.shape[1] - 1, : y.shape[2] - 1], 3 * _SIDE - 1)
        means.append((sums[0] / sums[1]).flatten())
    down, across = (each[means[0].isfinite() & means[1].isfinite()] for each in means)
    flattest = down.topk(math.ceil(_FLATTEST * len(down)), largest=False).indices
    return float(f"{across[flattest].median().sqrt():.4g}") if len(down) >= _FEWEST else 0.0
