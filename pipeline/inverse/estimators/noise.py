"""The estimator of noise: which part of a scan to measure, which of two measurements to believe, and how far.

A network reads grain (`noise_reading.py`). The floor of the flattest blocks (`noise_floor.py`) is more exact for white
noise, and serves where the network cannot.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.inverse.estimators.base import Damage, Estimate, Finding
from pipeline.inverse.estimators.mount import Print, find_print
from pipeline.inverse.estimators.noise_floor import Cut, noise_floor
from pipeline.inverse.estimators.noise_reading import VERY_COARSE, VISIBLE, GrainReading, coarseness, read_grain
from pipeline.inverse.noise import Gaussian, Grain
from pipeline.inverse.windows import to_floats

_SURE_IF_OPEN, _SURE_IF_ENCLOSED = 0.9, 0.25
"""The confidence that it takes to set a mount aside."""
_MOST_OVER_CONTRAST = 1.8
"""Beside what may be a sky, the noise must be visible, and less than this many times the print's contrast."""
_HARMLESS = 2 / 255
"""Low confidence never reduces the floor below this standard deviation."""
_NEGLIGIBLE, _NOTABLE, _STRONG = 0.5 / 255, 1.5 / 255, 15 / 255
"""Less noise than the first counts as none, so that a clean picture is copied unchanged. Less than the second is not
reported, and more than the third has drowned fine detail."""
_FAINT, _PLAIN, _FAINT_SHARE = 1.5 / 255, 3 / 255, 0.5
"""Every good photograph has faint grain. Only this share of it is removed, which rises to all of plain grain."""
_DOUBTFUL, _CERTAIN = 0.3, 0.65
"""A reading's least level over its likeliest, at a confidence of 0 and of 1."""
_VETO = 2
"""Where the floor looks like texture, the network's doubt counts this many times more."""
_UNSURE, _SURE = 0.25, 0.5
"""Below the first confidence the grain is left, and up to the second its removal is flagged."""
_HIDDEN = 4
"""Where even the flattest blocks have this many times the grain's level, as in small print, the grain is a guess."""
_FINE, _COARSE = 2, 8
"""The `coarseness` of fine grain and of coarse."""
_FINE_MARGIN, _COARSE_MARGIN = 1.05, 1.35
"""Factors on the grain's level. Too little for coarse grain leaves blotches, which costs more than too much does."""
_FAR, _NEAR = 2, 1.25
"""The network agrees with the floor if it reads less by at most the first factor, or more by at most the second."""
_WHITE = 2.5
"""White noise may be read with this many times the power in middle frequencies as in high ones."""
_UNLEARNED = 40 / 255
"""The network has seen little noise that is stronger."""
_BLOCKY = 8
"""A JPEG's blocks show if the mean step of its lowest frequencies is this large, as at quality 80."""
_FEWEST = 24
_MEDIAN_OF_NORMAL = 0.6745
"""The median of a standard normal's absolute value."""


class Measured(NamedTuple):
    noise: Gaussian
    """What to remove."""
    confidence: float
    seen: float
    """The likeliest standard deviation, whatever the confidence."""


def find_noise(y: Tensor, damage: Damage) -> Estimate | None:
    """The estimator of noise. Masked pixels do not count."""
    if damage.noise is not None:
        return None
    found = estimate_noise(y, damage.tensors.get("mask"), damage.device, damage.white, damage.jpeg_steps)
    damage = replace(damage, noise=found.noise if found.noise.sigma >= _NEGLIGIBLE else Gaussian(sigma=0))
    if found.seen >= (VISIBLE if found.confidence < _UNSURE else _NOTABLE):
        damage = damage.noting("noise", _finding(found, _is_blocky(damage.jpeg_steps)))
    return Estimate(damage, round(found.confidence, 3))


def estimate_noise(
    y: Tensor,
    observed: Tensor | None = None,
    device: torch.device | None = None,
    white: int | None = None,
    jpeg_steps: Tensor | None = None,
) -> Measured:
    """The noise of one picture (C, H, W). `observed` (H, W) is true where a pixel counts.

    The confidence is 0 where nothing could be measured. The level is already scaled by the confidence.
    """
    height, width = y.shape[1:]

    def measure(within: Print | None) -> Measured:
        def cut(rows: slice, columns: slice) -> tuple[Tensor, Tensor]:
            part = to_floats(y[:, rows, columns].to(device), white)
            counts = torch.ones_like(part[0], dtype=torch.bool)
            if observed is not None:
                counts &= observed[rows, columns].to(device).bool()
            if within and within.angle:
                down, across = (torch.arange(side, device=device) for side in (height, width))
                counts &= within.covers(down[rows], across[columns])
            return part, counts

        rows, columns = (within.rows, within.columns) if within else (slice(None), slice(None))
        return _measure(cut, (range(height)[rows], range(width)[columns]), (height, width), jpeg_steps)

    if mounted := find_print(y, device, white):
        found = measure(mounted)
        if _is_grainy(mounted, found.noise.sigma, found.confidence):
            return found
    return measure(None)


def _measure(cut: Cut, box: tuple[range, range], size: tuple[int, int], jpeg_steps: Tensor | None) -> Measured:
    def in_box(*parts: slice) -> tuple[Tensor, Tensor]:
        rows, columns = (span[part] for span, part in zip(box, parts, strict=True))
        return cut(slice(rows.start, rows.stop), slice(columns.start, columns.stop))

    reading = read_grain(cut, box, size, jpeg_steps)
    floor, confidence = noise_floor(in_box, *map(len, box))
    if reading is None or (floor.is_white and confidence and _agrees(reading.grain, floor.sigma)):
        sigma = max(confidence * floor.sigma, min(floor.sigma, _HARMLESS))
        return Measured(_at_level(floor, sigma), confidence, floor.sigma)
    if floor.sigma > _HIDDEN * reading.grain.sigma > VISIBLE and not _is_blocky(jpeg_steps):
        return _to_remove(reading, 0.0, jpeg_steps)
    # Bare grain and bare texture look alike to the network, which then hedges. That would turn the one into worms and
    # smear the other, so the floor's own tests of texture decide.
    doubt = 1 - _confidence(reading)
    if doubt and confidence == 1 and reading.grain.sigma < floor.sigma < _FAR * reading.most:
        settled = reading._replace(grain=reading.grain.model_copy(update={"sigma": floor.sigma}), least=floor.sigma)
        return _to_remove(settled, _SURE, jpeg_steps)
    # The floor's blocks are too small to judge the coarsest grain by.
    veto = _VETO * (1 - confidence) * (coarseness(reading.grain) < VERY_COARSE)
    return _to_remove(reading, max(0.0, 1 - doubt * (1 + veto)), jpeg_steps)


def _confidence(reading: GrainReading) -> float:
    return _ramp(reading.least / reading.grain.sigma, _DOUBTFUL, _CERTAIN)


def _to_remove(reading: GrainReading, confidence: float, jpeg_steps: Tensor | None) -> Measured:
    grain, least, _ = reading
    sigma = least + confidence * (grain.sigma - least)
    if confidence < _UNSURE:
        sigma = min(sigma, _FAINT)
    if not _is_blocky(jpeg_steps):
        sigma *= _FAINT_SHARE + (1 - _FAINT_SHARE) * _ramp(sigma, _FAINT, _PLAIN)
    margin = _FINE_MARGIN + (_COARSE_MARGIN - _FINE_MARGIN) * _ramp(coarseness(grain), _FINE, _COARSE)
    return Measured(_at_level(grain, margin * sigma), confidence, grain.sigma)


def _may_be_white(grain: Grain) -> bool:
    return grain.sigma > _UNLEARNED or all(sum(each[1:3]) <= _WHITE * sum(each[5:7]) for each in grain.spectrum)


def _agrees(grain: Grain, floor: float) -> bool:
    return floor > _UNLEARNED or (_may_be_white(grain) and floor / _FAR <= grain.sigma <= _NEAR * floor)


def _is_blocky(jpeg_steps: Tensor | None) -> bool:
    return jpeg_steps is not None and jpeg_steps[0, :4, :4].float().mean().item() >= _BLOCKY


def _ramp(value: float, low: float, high: float) -> float:
    return min(1.0, max(0.0, (value - low) / (high - low)))


def _at_level(noise: Gaussian, sigma: float) -> Gaussian:
    return noise.model_copy(update={"sigma": float(f"{sigma:.4g}")})


def _finding(found: Measured, blocky: bool) -> Finding:
    noise, levels = found.noise, 255 * found.seen
    coarse = isinstance(noise, Grain) and coarseness(noise) >= _COARSE
    kind = "noise" if noise.is_white else "coarse grain" if coarse else "grain"
    words = f"{'JPEG blocks and ' * blocky}{kind} of about {levels:.0f} levels in 255"
    measures = {"levels": round(levels, 1)}
    if found.confidence < _UNSURE:
        return Finding(words, measures, left="it may be the picture's own texture")
    if found.confidence <= _SURE and noise.sigma > VISIBLE:
        return Finding(words, measures, risk="some of the grain may be the picture's own texture")
    strong = found.seen > (_STRONG / 2 if coarse else _STRONG)
    return Finding(words, measures, risk="the grain is stronger than fine detail" if strong else None)


def median_noise(y: Tensor, observed: Tensor) -> Gaussian | None:
    """White noise from the median of the finest diagonal Haar coefficients (Donoho and Johnstone, 1994).

    It takes some texture for noise, but needs few pixels. It gives None if even those are not observed.
    """
    height, width = (side // 2 * 2 for side in y.shape[1:])
    corners = [(..., slice(top, height, 2), slice(left, width, 2)) for top in (0, 1) for left in (0, 1)]
    first, second, third, fourth = (y[each] for each in corners)
    whole = torch.stack([observed[each] for each in corners]).all(dim=0)
    detail = ((first - second - third + fourth) / 2)[:, whole]
    if detail.numel() < _FEWEST:
        return None
    return Gaussian(sigma=float(f"{detail.abs().median() / _MEDIAN_OF_NORMAL:.4g}"))


def _is_grainy(found: Print, sigma: float, confidence: float) -> bool:
    """Whether to believe the noise measured in a print. What is not enclosed may be grass or sand below a sky."""
    if found.enclosed:
        return confidence >= _SURE_IF_ENCLOSED and sigma > _HARMLESS
    return confidence >= _SURE_IF_OPEN and VISIBLE < sigma < _MOST_OVER_CONTRAST * found.contrast
