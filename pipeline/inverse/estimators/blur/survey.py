"""What the sharpest places of a picture say about its blur, as features for `network.py`.

Patches are taken from an even grid, so the cost is bounded however large the picture is. Those with the most detail are
described by their spectra and by their steepest edges (Delbracio et al., Polyblur, 2021).
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.inverse.interpolation import interpolate_holes
from pipeline.inverse.windows import to_floats

SIDE = 32
_LEAST_STRIDE, _MOST_PATCHES, _FEWEST_PATCHES = 22, 4096, 4
_MOST_HOLES = 0.06
"""Up to this share of a patch, holes are interpolated. A patch with more is left out."""
_LEAST_DETAIL = 50
"""Some patch must have this many times the power of the noise. Blank paper has no edge to be sharp."""
_CHOSEN = 14
"""So many patches are chosen by each of three measures of detail."""
_WINDOW, _WHOLE, _MOST_WINDOWS = 256, 400, 3
"""The side of a window, up to which side the one window is the whole picture, and how many there may be."""
_RINGS, _WIDE_RINGS, _SECTORS = 17, 6, 8
_TINY = 1e-7
"""A power below that of 8 bits' rounding, which keeps logarithms finite."""
_DIRECTIONS = ((0, 1), (1, 1), (1, 0), (1, -1))
_LAGS = (1, 2, 4, 7)
PATCH_FEATURES, PICTURE_FEATURES = 2 * _RINGS + 2 * _WIDE_RINGS + 10, _WIDE_RINGS * _SECTORS + _RINGS + 17


class Survey(NamedTuple):
    patches: Tensor
    """(N, PATCH_FEATURES)."""
    picture: Tensor
    """(PICTURE_FEATURES,): what the patches have in common, as a shake's direction and echoes."""
    centres: Tensor
    """(N, 2): each patch's row and column, in the picture's own pixels."""


class View(NamedTuple):
    """A picture (C, H, W) in its own depth on the CPU, seen in grey and `factor` times smaller on a device."""

    y: Tensor
    observed: Tensor | None
    white: int | None
    device: torch.device
    factor: int = 1

    @property
    def shape(self) -> tuple[int, int]:
        return self.y.shape[1] // self.factor, self.y.shape[2] // self.factor

    def grey(self, samples: Tensor) -> Tensor:
        """(C, N, rows, columns) of the picture's samples as (N, rows, columns) of the view."""
        planes = to_floats(samples.to(self.device), self.white).float().mean(dim=0)
        return F.avg_pool2d(planes, self.factor) if self.factor > 1 else planes

    def holes(self, observed: Tensor) -> Tensor:
        """(N, rows, columns) of the mask as the view's pixels: 1 where any part of one is missing."""
        return F.max_pool2d(1 - observed.to(self.device).float(), self.factor)


def _filled(planes: Tensor, holes: Tensor) -> Tensor:
    return interpolate_holes(planes[:, None], 1 - holes[:, None])[:, 0]


def survey(view: View) -> Survey | None:
    """None if the picture is too small or too blank, or has too many holes."""
    side, (height, width) = SIDE * view.factor, view.y.shape[1:]
    if min(height, width) < 2 * side:
        return None
    stride = max(_LEAST_STRIDE * view.factor, math.ceil((height * width * view.factor**2 / _MOST_PATCHES) ** 0.5))
    patches = view.grey(view.y.unfold(1, side, stride).unfold(2, side, stride).flatten(1, 2))
    starts = (torch.arange(0, each - side + 1, stride, device=view.device) for each in (height, width))
    centres = torch.cartesian_prod(*starts) + side // 2
    usable = patches.isfinite().flatten(1).all(dim=1)
    if view.observed is not None:
        observed = view.observed.unfold(0, side, stride).unfold(1, side, stride).flatten(0, 1)
        holes = view.holes(observed)
        shares = holes.mean(dim=(1, 2))
        usable &= shares <= _MOST_HOLES
        if (holed := usable & (shares > 0)).any():
            patches[holed] = _filled(patches[holed], holes[holed])
    if int(usable.sum()) < _FEWEST_PATCHES:
        return None
    return _describe(patches[usable], centres[usable])


def detailed_windows(view: View, found: Survey) -> Tensor:
    """(N, rows, columns) of the view, with any holes filled: a few that hold the most of the chosen patches."""
    sides = torch.tensor([side if max(view.shape) <= _WHOLE else min(side, _WINDOW) for side in view.shape])
    centres = found.centres.cpu() // view.factor
    corners = (centres - sides // 2).clamp_min(0).minimum(torch.tensor(view.shape) - sides)
    holds = ((centres >= corners[:, None]) & (centres < corners[:, None] + sides)).all(dim=2)
    windows: list[Tensor] = []
    while len(windows) < _MOST_WINDOWS and holds.sum(dim=1).max() > (_CHOSEN // 4 if windows else 0):
        best = holds.sum(dim=1).argmax()
        top, left, bottom, right = (view.factor * torch.cat([corners[best], corners[best] + sides])).tolist()
        window = view.grey(view.y[:, None, top:bottom, left:right]).nan_to_num(0, 0, 0)
        if view.observed is not None:
            window = _filled(window, view.holes(view.observed[None, top:bottom, left:right]))
        windows.append(window)
        holds = holds & ~holds[best]
    return torch.cat(windows)


def _describe(patches: Tensor, centres: Tensor) -> Survey | None:
    taper, rings, sectors = _layout(patches.device)
    spectra = torch.fft.rfft2((patches - patches.mean(dim=(1, 2), keepdim=True)) * taper)
    power = (spectra.real.square() + spectra.imag.square()).flatten(1) + _TINY
    radial = power @ rings
    # Blank paper and clipped skies say nothing of the noise.
    alive = radial[:, 8:].mean(dim=1) > 2 * _TINY
    floor = (radial[alive] if bool(alive.any()) else radial).quantile(0.15, dim=0)
    above = radial / floor
    coarse, fine = radial[:, 2:5].mean(dim=1), radial[:, 6:13].mean(dim=1)
    if coarse.max() < _LEAST_DETAIL * floor[8:12].mean():
        return None
    crispness = radial[:, 4:11].mean(dim=1) / (radial[:, 1:3].mean(dim=1) + 300 * floor[4:11].mean())
    ranks = torch.stack([coarse, fine, crispness]).argsort(dim=1, descending=True)
    chosen = ranks[:, torch.arange(_CHOSEN, device=ranks.device) % len(patches)].flatten()

    logs, level = power[chosen].log(), coarse[chosen, None].log()
    polar = (power[chosen] @ sectors).log().unflatten(1, (_WIDE_RINGS, _SECTORS)) - level[..., None]
    strongest = polar[:, 1:3].sum(dim=1).argmax(dim=1)[:, None, None].expand(-1, _WIDE_RINGS, 1)
    across, along = (polar.gather(2, (strongest + turn) % _SECTORS)[..., 0] for turn in (0, _SECTORS // 2))
    steps, bends, contrast = _edges(patches[chosen])
    own = [radial[chosen].log() - level, above[chosen].log(), across, along, level, contrast.log()]
    evenness = steps[:, :1].amin(dim=2) / steps[:, :1].amax(dim=2)
    edges = [(steps.amax(dim=2) / contrast).log(), evenness, (bends / contrast).log()]
    return Survey(torch.cat(own + edges, dim=1), _in_common(logs, polar, steps, rings), centres[chosen])


def _edges(patches: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The largest differences (N, lags, directions), second differences (N, 3), and the contrast (N, 1)."""
    reach = max(_LAGS) // 2 + 1

    def moved(down: int, across: int) -> Tensor:
        return patches[:, reach + down : SIDE - reach + down, reach + across : SIDE - reach + across]

    def step(lag: int, down: int, across: int) -> Tensor:
        before, after = lag // 2, lag - lag // 2
        return (moved(after * down, after * across) - moved(-before * down, -before * across)).abs_().amax(dim=(1, 2))

    def bend(lag: int) -> Tensor:
        around = moved(lag, 0) + moved(-lag, 0) + moved(0, lag) + moved(0, -lag)
        return around.sub_(moved(0, 0), alpha=4).abs_().amax(dim=(1, 2))

    steps = torch.stack([step(lag, *each) for lag in _LAGS for each in _DIRECTIONS], dim=1)
    contrast = patches.amax(dim=(1, 2)) - patches.amin(dim=(1, 2))
    least = 1 / 512
    bends = torch.stack([bend(lag) for lag in (1, 2, 4)], dim=1)
    return steps.unflatten(1, (len(_LAGS), -1)) + least, bends + least, contrast[:, None] + least


def _in_common(logs: Tensor, polar: Tensor, steps: Tensor, rings: Tensor) -> Tensor:
    """Directions are counted from the weakest, so that the features hardly change when the picture turns."""
    mean = polar.mean(dim=0)
    mean = mean - mean.mean(dim=1, keepdim=True)
    turned = (mean[1:4].sum(dim=0).argmin() + torch.arange(_SECTORS, device=mean.device)) % _SECTORS
    spectrum = logs.mean(dim=0)
    uneven = spectrum - (rings > 0).to(logs) @ (spectrum @ rings)
    # A shake repeats each edge, which shows as peaks in the cepstrum.
    echoes = torch.fft.irfft2(uneven.reshape(SIDE, -1), (SIDE, SIDE))[2 : SIDE // 2].flatten().sort().values
    steepest = (steps[:, 0] / steps[:, 2]).topk(4, dim=0).values.mean(dim=0).sort().values
    largest = steps[:, 0].amax(dim=0).log().sort().values
    roughness = (uneven.square() @ rings + 1e-3).log()
    peaks = [echoes[:8:2], echoes[-8::2], echoes.std()[None]]
    return torch.cat([mean[:, turned].flatten(), roughness, *peaks, steepest, largest - largest.mean()])


@lru_cache(maxsize=4)
@torch.inference_mode(False)
def _layout(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The taper, and the matrices that average a patch's power over rings and over sectors of wider rings."""
    profile = torch.sin(math.pi * (torch.arange(SIDE) + 0.5) / SIDE) ** 2
    taper = profile.outer(profile)
    down, across = torch.meshgrid(SIDE * torch.fft.fftfreq(SIDE), SIDE * torch.fft.rfftfreq(SIDE), indexing="ij")
    radius, angle = down.hypot(across).flatten(), down.atan2(across).flatten() * _SECTORS / math.pi
    rings = F.one_hot(radius.round().long().clamp(1, _RINGS) - 1).float()
    wide = F.one_hot(torch.bucketize(radius, torch.tensor([2.5, 4.5, 6.5, 9.5, 12.5]))).float()
    apart = (angle[:, None] - torch.arange(_SECTORS) + _SECTORS / 2) % _SECTORS - _SECTORS / 2
    sectors = (wide[:, :, None] * (1 - apart.abs()).clamp_min(0)[:, None]).flatten(1)
    parts = taper / taper.norm(), rings / rings.sum(dim=0), sectors / sectors.sum(dim=0)
    taper, rings, sectors = (each.to(device, torch.float32) for each in parts)
    return taper, rings, sectors
