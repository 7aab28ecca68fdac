"""The blur of one picture: soft focus, or camera shake.

A small network reads the picture's sharpest places, which is all that a sharp picture costs. It gives soft focus its
width and shape, and a shake's kernel is then searched for. Neither is used unless it fits the picture.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.inverse.estimators.base import Damage, Estimate, Finding
from pipeline.inverse.estimators.blur.fit import misfit
from pipeline.inverse.estimators.blur.kernels import centred, length, resampled, soft_focus_of, span
from pipeline.inverse.estimators.blur.network import Reading, read
from pipeline.inverse.estimators.blur.shake import find_shake
from pipeline.inverse.estimators.blur.spectrum import Spectrum
from pipeline.inverse.estimators.blur.survey import Survey, View, detailed_windows, survey
from pipeline.inverse.estimators.noise_reading import VISIBLE
from pipeline.inverse.noise import BANDS, Gaussian, Grain, Noise
from pipeline.inverse.operators import Chain, Identity, Mask
from pipeline.inverse.operators.blur import Blur, before_mask

_LIKELY, _SURE = 0.6, 0.85
"""From the first probability a blur is reported, and from the second it is repaired."""
_POSSIBLE, _CONCEIVABLE = 0.2, 0.05
_LEAST_WIDTH = 0.6
"""Sharp photographs differ in softness by nearly this much, so less is no damage."""
_SLIGHT, _HEAVY_GRAIN = 1.0, 0.025
_MOST_WIDTH, _MOST_LENGTH = 2.2, 8.0
"""Past these, the blur is measured on a picture of half the size, if that is large enough."""
_MOST_FACTOR, _LEAST_SIDE = 8, 200
_MOST_KERNEL = 51
"""The longest side that a shake is expected to have, at the size where it is searched for."""
_FITS, _HOPELESS = 1.6, 4.0
"""Past the first misfit a repair backs off. Past the second, a shake is left."""
_MOST_OVERSHOOT = 2.2, 4.0
"""For a Gaussian and for a disc, whose sharp zeros the spectrum's own leakage fills."""
_MOST_TRIED, _BACK_OFF, _MOST_BACK_OFFS = 6, 0.92, 8
"""So many of the likeliest kinds of soft focus are tried, and then Gaussians, each narrower by this factor."""
_SHAKE_ERROR, _FOCUS_ERROR = 0.1, 0.07
"""A kernel's error counts as noise of this many times the picture's root mean square gradient."""
_ERROR_SPECTRUM = (10, 4, 1.8, 1, 0.64, 0.44, 0.33, 0.25)
"""That error is a filtered copy of the scene, so its power falls as the square of the frequency."""
_STOPPED, _STOPPED_SHARE = 0.1, 0.2
"""The noise shows by itself if a kernel passes at most so much, at this share of all frequencies."""
_ROUNDING = 1 / 255 / 12**0.5
_UNSURE = "it may be part of the picture"


class _Seen(NamedTuple):
    view: View
    survey: Survey
    reading: Reading
    confidence: float
    """That no part of the picture is sharp."""

    @property
    def shaken(self) -> bool:
        return self.reading.shaken > self.reading.soft

    @property
    def wide(self) -> bool:
        """A shake too long for the network may look like soft focus, so the less likely kind counts too."""
        _, soft, shaken, width, _, long = self.reading
        return (soft > _POSSIBLE and width > _MOST_WIDTH) or (shaken > _POSSIBLE and long > _MOST_LENGTH)

    @property
    def blurred(self) -> bool:
        return self.confidence >= _LIKELY and (self.shaken or self.reading.width >= _LEAST_WIDTH)


class _Found(NamedTuple):
    finding: Finding
    kernel: Tensor | None = None
    error: float = 0.0
    """What the kernel leaves unexplained, as a standard deviation."""


def find_blur(y: Tensor, damage: Damage) -> Estimate | None:
    """The estimator of blur. It raises the noise, so that the solver does not amplify the kernel's own error."""
    stated = damage.operator.operators if isinstance(damage.operator, Chain) else (damage.operator,)
    if "kernel" in damage.tensors or any(each and not isinstance(each.stored(), Identity | Mask) for each in stated):
        return None
    seen = _look(y, damage)
    if seen is None or not seen.blurred:
        return None
    if seen.confidence < _SURE and not damage.repairs_unsure:
        found = _Found(Finding("what may be " + ("camera shake" if seen.shaken else "soft focus"), left=_UNSURE))
    elif _is_lost_in_grain(seen, damage.noise):
        return None
    else:
        spectrum, noise, missed = _measured(seen.view, seen.survey, damage.noise)
        found = (_shake if seen.shaken else _soft)(seen, spectrum, noise)
    if found.kernel is not None:
        tensors = {**damage.tensors, "kernel": found.kernel}
        if seen.confidence < _SURE:
            found = found._replace(finding=replace(found.finding, risk="the blur may have been a part of the picture"))
        raised = _raised(damage.noise, max(_jpeg_error(damage), missed), found.error, len(y))
        damage = replace(damage, operator=Blur(open_edges=True), tensors=tensors, noise=raised)
    return Estimate(damage.noting("blur", found.finding), round(seen.confidence, 3))


def with_faint_noise(y: Tensor, damage: Damage) -> Damage:
    """An estimated noise, raised to all that the picture shows where a stated blur has removed the scene."""
    blur = before_mask(damage.operator.stored()) if damage.operator else None
    if not isinstance(blur, Blur) or not isinstance(damage.noise, Gaussian) or damage.noise.sigma > VISIBLE:
        return damage
    tensors, frequencies = {name: each[None] for name, each in damage.tensors.items()}, torch.fft.fftfreq(32).float()
    response = blur.frequency_response(tensors, frequencies, frequencies)
    view = View(y, damage.tensors.get("mask"), damage.white, damage.device)
    if response is None or response.abs().quantile(_STOPPED_SHARE) > _STOPPED or not (found := survey(view)):
        return damage
    *_, missed = _measured(view, found, damage.noise)
    # More than faint noise would have been found already. It is texture, and the stated blur is too wide.
    is_faint = _ROUNDING < missed < VISIBLE
    return replace(damage, noise=_raised(damage.noise, missed, 0, len(y))) if is_faint else damage


def suggested_sigma(y: Tensor, damage: Damage) -> float | None:
    """The `operator.sigma` that suits a picture, whatever is stated. It is 0 if the picture is sharp.

    None if the picture cannot be measured, or is shaken.
    """
    if (seen := _look(y, damage)) is None:
        return None
    if not seen.blurred:
        return 0.0
    if seen.shaken:
        return None
    spectrum, noise, _ = _measured(seen.view, seen.survey, damage.noise)
    focus = _first_that_fits(_narrower_gaussians(seen.reading.width), spectrum, noise)
    return 0.0 if focus is None else round(seen.view.factor * focus[0], 1)


def _look(y: Tensor, damage: Damage) -> _Seen | None:
    """At the largest size where the blur is within the network's range."""
    view, seen = View(y, damage.tensors.get("mask"), damage.white, damage.device), None
    while True:
        # Under a very wide blur, patches of the full size look blank.
        if found := survey(view):
            reading = read(found)
            seen = _Seen(view, found, reading, min(1 - reading.sharp, seen.confidence if seen else 1))
            if seen.confidence < _SURE or not seen.wide:
                return seen
        if view.factor == _MOST_FACTOR or min(view.shape) < 2 * _LEAST_SIDE:
            return seen
        view = view._replace(factor=2 * view.factor)


def _is_lost_in_grain(seen: _Seen, noise: Noise | None) -> bool:
    """Such softness may be that of the grain itself, and undoing it would sharpen little else."""
    slight = not seen.shaken and seen.view.factor * seen.reading.width < _SLIGHT
    return slight and isinstance(noise, Grain) and noise.sigma > _HEAVY_GRAIN


def _soft(seen: _Seen, spectrum: Spectrum, noise: float) -> _Found:
    factor, reading = seen.view.factor, seen.reading
    likely = spectrum.likely_foci(reading.width, reading.disc)[:_MOST_TRIED]
    focus = _first_that_fits([*likely, *_narrower_gaussians(_BACK_OFF * reading.width)], spectrum, noise)
    # A tight, looping shake looks like soft focus, until that does not fit.
    may_be_shaken = focus != likely[0] and reading.shaken > _CONCEIVABLE
    if may_be_shaken and (shake := _shake(seen, spectrum, noise)).kernel is not None:
        return shake
    if focus is None:
        return _Found(Finding("soft focus", left="its repair would ring"))
    width, disc = focus
    sigma = factor * width
    measures = {"sigma": round(sigma, 2), **_recorded(soft_focus_of(width, disc), factor)}
    finding = Finding(f"soft focus, with a sigma of {sigma:.1f} pixels", measures)
    return _Found(finding, soft_focus_of(sigma, disc), _FOCUS_ERROR * _steepness(spectrum.windows))


def _narrower_gaussians(width: float) -> list[tuple[float, float]]:
    """A Gaussian has no zeros, so one that is too narrow only leaves some of the blur."""
    return [(width * _BACK_OFF**step, 0.0) for step in range(_MOST_BACK_OFFS)]


def _first_that_fits(foci: list[tuple[float, float]], spectrum: Spectrum, noise: float) -> tuple[float, float] | None:
    for width, disc in foci:
        if width >= _BACK_OFF * _LEAST_WIDTH:
            kernel, most = soft_focus_of(width, disc), _MOST_OVERSHOOT[disc == 1]
            if spectrum.overshoot(kernel, noise) <= most and misfit(spectrum.windows, kernel, noise) <= _FITS:
                return width, disc
    return None


def _shake(seen: _Seen, spectrum: Spectrum, noise: float) -> _Found:
    windows = spectrum.windows
    factor, side = seen.view.factor, min(round(4 * seen.reading.length) + 9, _MOST_KERNEL)
    if min(windows.shape[1:]) < 4 * side:
        return _Found(Finding("camera shake", left="the picture is too small to trace it"))
    traced = find_shake(windows, side, noise)
    if traced is None or length(traced) < seen.reading.length / 2:
        return _Found(Finding("camera shake", left="its path could not be traced"))
    kernel = centred(traced.cpu())
    words, measures = f"camera shake over about {factor * span(kernel)} pixels", _recorded(kernel, factor)
    if (excess := misfit(windows, kernel, noise)) > _HOPELESS:
        return _Found(Finding(words, measures, left="it is not the same all over the picture"))
    risk = "the shake's path fits only roughly" if excess > _FITS else None
    error = _SHAKE_ERROR * _steepness(windows) * max(1, excess / _FITS) ** 2
    whole = resampled(kernel, factor, factor * (len(kernel) + 1) - 1)
    return _Found(Finding(words, measures, risk=risk), whole, error)


def _recorded(kernel: Tensor, factor: int) -> dict[str, object]:
    """A wide kernel is recorded at the size where it was measured."""
    rows = [[round(value, 5) or 0 for value in row] for row in kernel.tolist()]
    return {"kernel": rows} | ({"kernel_reduced_by": factor} if factor > 1 else {})


def _steepness(windows: Tensor) -> float:
    """The root mean square gradient, over two pixels each way so that noise has little part in it."""
    smaller = F.avg_pool2d(windows, 2)
    return math.hypot(*(float(smaller.diff(dim=axis).square().mean().sqrt()) for axis in (1, 2))) / 2


def _measured(view: View, found: Survey, noise: Noise | None) -> tuple[Spectrum, float, float]:
    """The most detailed windows, their noise, and the white noise in the picture's samples that `noise` leaves out.

    The estimator of noise understates faint grain, so that a clean picture stays as it is. Deblurring amplifies it.
    """
    spectrum, known = Spectrum(detailed_windows(view, found)), _grey_noise(noise, view)
    level = max(known, spectrum.floor())
    return spectrum, level, view.factor * math.sqrt(len(view.y) * (level**2 - known**2))


def _grey_noise(noise: Noise | None, view: View) -> float:
    """The noise of the view at a typical frequency. At the lowest, a blurred texture is easily taken for grain."""
    channels, noise = len(view.y), noise or Gaussian(sigma=0)
    if (gaussian := noise.as_gaussian()) and gaussian.describes(channels):
        power = gaussian.power(torch.empty(1, channels, 32, 32))[0, : 32 // view.factor, : 32 // view.factor]
        variance = gaussian.sigma**2 * float(power.median())
    else:
        variance = float(noise.variance(torch.tensor(0.5)))
    return math.sqrt(variance / channels) / view.factor


def _jpeg_error(damage: Damage) -> float:
    """Quantisation leaves fine noise beside edges, and none in the flat parts where noise is measured."""
    if damage.jpeg_steps is None:
        return 0.0
    return _ROUNDING * float(damage.jpeg_steps[0, :4, :4].float().mean())


def _raised(noise: Noise | None, white: float, coloured: float, channels: int) -> Noise:
    """With noise of these standard deviations added. A noise that depends on the signal stays as it was stated."""
    noise, white = noise or Gaussian(sigma=0), max(white, _ROUNDING)
    if not isinstance(noise, Gaussian):
        return noise
    sigma = float(f"{math.hypot(noise.sigma, white, coloured):.4g}")
    if not isinstance(noise, Grain):
        if not coloured or channels not in (1, 3):
            return noise.model_copy(update={"sigma": sigma})
        noise = Grain(sigma=noise.sigma, spectrum=((1.0,) * BANDS,) * channels)
    own = noise.sigma

    def mixed(rows: tuple[tuple[float, ...], ...], shape: tuple[float, ...]) -> tuple[tuple[float, ...], ...]:
        # A kernel's error is nearly all in brightness, as the picture is.
        powers = own**2 * np.reshape(rows, (len(rows), len(shape))) + white**2
        powers[:1] += channels * coloured**2 * np.array(shape)
        return tuple(tuple(float(f"{each:.3g}") for each in row) for row in powers / sigma**2)

    spectrum, coarse = mixed(noise.spectrum, _ERROR_SPECTRUM), mixed(noise.coarse, _ERROR_SPECTRUM[:1] * 2)
    return noise.model_copy(update={"sigma": sigma, "spectrum": spectrum, "coarse": coarse})
