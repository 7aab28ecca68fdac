"""Simulated damage beyond white noise, for a network that is told its profile. It is drawn on the host, row by row.

Breadth counts for more than realism here: the network has to follow any profile that an estimator or a solver gives it.
"""

import io
import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from PIL import Image, ImageDraw
from torch import Tensor

from pipeline.diffusion.noise_profile import BINS, HOLE_STD, ROUNDING_STD, NoiseMix, NoiseProfile, binned
from pipeline.inverse.interpolation import interpolate_holes
from pipeline.inverse.operators import Downsample
from pipeline.inverse.spectrum import Spectrum, dct, idct, power_like
from pipeline.inverse.wiener import WienerFilter, on_fft_grid

_WHITE_SHARE = 0.4
"""Of real noise, this share is white and even, and only clipped."""
_FAINTER = 0.4
"""Grain is drawn at this fraction of the process's σ, since real noise is seldom strong."""


class Degraded(NamedTuple):
    """One row, with a batch axis of length 1."""

    noisy: Tensor
    sigma: float
    profile: NoiseProfile

    def error_std(self) -> float:
        """The root mean square error that the profile predicts."""
        spectrum, lost, _, holes, _ = self.profile
        variance = self.sigma**2 * (1 if spectrum is None else spectrum.mean().item())
        variance += 0 if lost is None else lost.mean().item()
        return math.sqrt(variance + (0 if holes is None else holes.mean().item() * HOLE_STD**2))


def degrade(x: Tensor, sigma: float, mix: NoiseMix, prior: Spectrum, random: Generator) -> Degraded | None:
    """Damage one image (1, C, H, W) on [-1, 1]. None means that this one is to get plain white noise."""
    choice = random.random()
    if choice < mix.real:
        return real_noise(x, sigma, random)
    if choice < mix.real + mix.holes:
        return with_holes(x, sigma, random)
    return deconvolved(x, prior, random) if choice < mix.total() else None


def _log_uniform(random: Generator, low: float, high: float) -> float:
    return math.exp(random.uniform(math.log(low), math.log(high)))


def _normal(random: Generator, *shape: int) -> Tensor:
    return torch.from_numpy(random.standard_normal(shape, np.float32))


def _is_grey(x: Tensor) -> bool:
    return bool((x == x[:, :1]).all())


def _components(channels: int, grey: bool) -> Tensor:
    """(C, 1, 1): the power of unit white noise in each colour component. Grey noise is the same in every channel."""
    return torch.tensor([float(channels), *[0.0] * (channels - 1)] if grey else [1.0] * channels)[:, None, None]


def _smooth_field(random: Generator, channels: int, knots: int, size: tuple[int, ...]) -> Tensor:
    return F.interpolate(_normal(random, 1, channels, knots, knots), size, mode="bilinear", align_corners=True)


def real_noise(x: Tensor, sigma: float, random: Generator) -> Degraded:
    """Noise as a file holds it. The profile is the true one if the noise is white, and else as a good estimate."""
    channels, height, width = x.shape[1:]
    grey = channels > 1 and random.random() < (0.9 if _is_grey(x) else 0.1)
    components = _components(channels, grey)
    white = _normal(random, *x.shape)
    if random.random() < _WHITE_SHARE:
        sigma = min(sigma, 0.6)
        noisy = (x + sigma * (white[:, :1] if grey else white)).clamp(-1, 1)
        return Degraded(noisy, sigma, NoiseProfile(components.expand(1, -1, BINS, BINS), clipped=noisy.abs() == 1))
    if random.random() < 0.25:
        # A camera's own noise reduction leaves speckles.
        white = white * white.abs() ** random.uniform(0, 0.6)
        white = white / white.square().mean().sqrt()
    power = _grain_power(random, channels, height, width) * components
    power, sigma = power / power.mean(), min(max(_FAINTER * sigma, ROUNDING_STD), 0.35)
    noise = idct(dct(white) * power.sqrt()) * (1 if grey else (0.12 * _normal(random, channels, 1, 1)).exp())
    level_of = _BrightnessCurve(random, x)
    noise = sigma * noise * level_of(x.mean(dim=1, keepdim=True) if grey else x)
    noisy = x + noise if random.random() < 0.1 else (x + noise).clamp(-1, 1)
    spectrum = binned(power)[None]
    if channels in (1, 3) and random.random() < 0.4:
        noisy, spectrum = _through_jpeg(x, noise, sigma, random)
    misjudged = 0.2 * _smooth_field(random, channels, 4, (BINS, BINS)) + random.normal(0, 0.2)
    level = None
    if random.random() < 0.7:
        # From the noisy image, as an estimator has it. Taken from the clean one, it would give the answer away.
        level = level_of(F.avg_pool2d(noisy, 7, 1, 3, count_include_pad=False)).square().mean(1, keepdim=True).sqrt()
    return Degraded(noisy, sigma, NoiseProfile(spectrum * misjudged.exp(), None, level, None, noisy.abs() == 1))


def _grain_power(random: Generator, channels: int, height: int, width: int) -> Tensor:
    """(C, H, W): grains of up to three sizes over a white floor, sometimes sharpened. Colour is often coarser."""
    stretch = math.exp(random.normal(0, 0.12))
    down, across = (torch.arange(side) * (math.pi / side) for side in (height, width))
    squared = (down[:, None] * stretch).square() + (across / stretch).square()

    def shape(widest: float) -> Tensor:
        power = torch.zeros_like(squared)
        for _ in range(random.integers(1, 4)):
            grain = (-squared * _log_uniform(random, 0.3, widest) ** 2).exp()
            power += grain / grain.mean() * _log_uniform(random, 0.1, 1)
        if random.random() < 0.2:
            power *= (1 + random.uniform(0.3, 2) * (1 - (-squared * random.uniform(0.3, 1.5)).exp())) ** 2
        return power / power.mean() + _log_uniform(random, 1e-3, 1)

    brightness = shape(1.2 if random.random() < 0.5 else 3.5)
    colour = brightness if random.random() < 0.35 else shape(6) * _log_uniform(random, 0.03, 2)
    return torch.stack([brightness, *(colour * math.exp(random.normal(0, 0.25)) for _ in range(channels - 1))])


class _BrightnessCurve:
    """The noise's level by brightness and by region, scaled to a mean square of 1 over the image `x`."""

    def __init__(self, random: Generator, x: Tensor) -> None:
        steps = random.normal(random.normal(0, 0.15), 0.3, 5) * (random.random() < 0.75)
        self._knots = torch.from_numpy(steps.cumsum()).float()
        self._region = 0.3 * (random.random() < 0.25) * _smooth_field(random, 1, 2, x.shape[2:])
        self._region = self._region - self(x).square().mean().log() / 2

    def __call__(self, x: Tensor) -> Tensor:
        place = ((x + 1) * 2).clamp(0, 3.999)
        below = place.long()
        return (self._knots[below].lerp(self._knots[below + 1], place - below) + self._region).exp()


def _through_jpeg(x: Tensor, noise: Tensor, sigma: float, random: Generator) -> tuple[Tensor, Tensor]:
    """The compressed image, and a spectrum between that of its error and that of the same noise on a flat image."""
    options = {"quality": int(random.integers(55, 99)), "subsampling": int(random.choice([0, 1, 2, 2]))}
    top, left = random.integers(16, size=2)

    def compressed(image: Tensor) -> Tensor:
        pixels = ((image[0].clamp(-1, 1) + 1) * 127.5).round().byte().permute(1, 2, 0).numpy()
        pixels, file = np.pad(pixels, ((top, 0), (left, 0), (0, 0)), "symmetric"), io.BytesIO()
        Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels).save(file, "JPEG", **options)
        pixels = np.array(Image.open(file)).reshape(pixels.shape)[top:, left:]
        return torch.from_numpy(pixels).permute(2, 0, 1)[None] / 127.5 - 1

    noisy, share = compressed(x + noise), random.random()
    actual, flat = (_radial_power(error) + ROUNDING_STD**2 / 4 for error in (noisy - x, compressed(noise)))
    return noisy, actual**share * flat ** (1 - share) / sigma**2


def _radial_power(error: Tensor) -> Tensor:
    """Averaged in wide rings, so that it says no more of this one draw than an estimator could know."""
    bins = torch.arange(BINS) + 0.5
    ring = (bins[:, None].hypot(bins) / 4).clamp(0.5, 8.5).flatten()
    weights = (1 - (ring - (torch.arange(9)[:, None] + 0.5)).abs()).clamp_min(0)
    power = binned(dct(error - error.mean(dim=(2, 3), keepdim=True)).square()).flatten(2)
    return ((power @ weights.T / weights.sum(dim=1) + 1e-12).log() @ weights).exp().unflatten(2, (BINS, BINS))


def with_holes(x: Tensor, sigma: float, random: Generator) -> Degraded:
    """Scattered pixels, or scratches and specks, are missing. The rest is noisy in half of the examples."""
    height, width = x.shape[2:]
    if random.random() < 0.25:
        missing = random.random((height, width)) < random.uniform(0.2, 0.92)
    else:
        sheet, covered = Image.new("1", (width, height)), random.uniform(0.04, 0.3)
        while np.asarray(sheet).mean() < covered:
            _draw_flaw(ImageDraw.Draw(sheet), random.random(2) * (width, height), random)
        missing = np.array(sheet)
    holes = torch.from_numpy(missing).float()[None, None]
    noisy, sigma, profile = (
        real_noise(x, 0.6 * sigma, random) if random.random() < 0.5 else (x, ROUNDING_STD, NoiseProfile())
    )
    clipped = None if profile.clipped is None else profile.clipped & (holes == 0)
    # The level under a hole would tell how bright the image is there.
    level = None if profile.level is None else interpolate_holes(profile.level.log(), 1 - holes).exp()
    profile = profile._replace(holes=holes, clipped=clipped, level=level)
    return Degraded(interpolate_holes(noisy, 1 - holes), sigma, profile)


def _draw_flaw(pen: ImageDraw.ImageDraw, start: np.ndarray, random: Generator) -> None:
    if random.random() < 0.6:
        turns = random.uniform(0, 2 * np.pi) + random.normal(0, random.uniform(0, 0.5), 8).cumsum()
        path = random.uniform(2, 12) * np.stack([np.cos(turns), np.sin(turns)], axis=1).cumsum(axis=0)
        pen.line([tuple(point) for point in start + path - path[4]], 1, round(_log_uniform(random, 0.8, 9)))
    else:
        turns = np.linspace(0, 2 * np.pi, 9)[1:] + random.uniform(0, 1)
        radii = _log_uniform(random, 1, 16) * random.uniform(0.6, 1.2, 8)
        pen.polygon([tuple(point) for point in start + (radii * [np.cos(turns), np.sin(turns)]).T], 1)


def deconvolved(x: Tensor, prior: Spectrum, random: Generator) -> Degraded:
    """What a Wiener filter makes of a blurred or shrunk image: its noise is coloured, and some detail is lost."""
    channels, height, width = x.shape[1:]
    factor = int(random.choice([1, 2, 3, 4], p=[0.65, 0.25, 0.05, 0.05])) if min(height, width) >= 4 else 1
    size = [2 * side // factor * factor for side in (height, width)]
    periodic = torch.cat([x, x.flip(2)], dim=2)
    # The shift varies where the measured pixels lie.
    shift = random.integers(factor, size=2).tolist()
    periodic = torch.cat([periodic, periodic.flip(3)], dim=3)[..., : size[0], : size[1]].roll(shift, dims=(2, 3))
    down, across = torch.fft.fftfreq(size[0]), torch.fft.fftfreq(size[1])
    if factor == 1:
        response = _blur(random, down[:, None], across)[None, None].to(torch.complex64)
    else:
        shrink = Downsample(factor=factor, filter="bicubic" if random.random() < 0.8 else "area")
        response = shrink.frequency_response({}, down, across)
    exact = factor > 1 and random.random() < 0.7
    std = ROUNDING_STD if exact else max(ROUNDING_STD, min(0.1, random.lognormal(math.log(0.016), 0.8)))
    grey = _is_grey(x)
    noise = std**2 * _components(channels, grey)
    power = on_fft_grid(power_like(prior, x), *size) * (noise > 0)
    wiener = WienerFilter(response, factor, power, noise.amax() * _log_uniform(random, 0.2, 3))
    y = wiener.measure(periodic)
    noisy = wiener(y + std * _normal(random, 1, 1 if grey else channels, *y.shape[2:]))
    sigma, profile = wiener.error(noise)
    return Degraded(noisy.roll([-each for each in shift], dims=(2, 3))[..., :height, :width], sigma.item(), profile)


def _blur(random: Generator, down: Tensor, across: Tensor) -> Tensor:
    """The frequency response of a Gaussian, of a disc, or of a camera's shaky path."""
    choice = random.random()
    if choice < 0.35:
        angle, width = random.uniform(0, np.pi), _log_uniform(random, 0.6, 3)
        along, athwart = (down * math.cos(turn) + across * math.sin(turn) for turn in (angle, angle + np.pi / 2))
        squared = along.square() + athwart.square() * (1 if random.random() < 0.5 else random.uniform(0.2, 1))
        return (-2 * (math.pi * width) ** 2 * squared).exp()
    if choice < 0.45:
        radial = (2 * math.pi * random.uniform(1, 5) * down.hypot(across)).clamp_min(1e-4)
        return 2 * torch.special.bessel_j1(radial) / radial
    path = (random.normal(0, 1, 2) + random.normal(0, random.uniform(0.1, 1), (48, 2)).cumsum(axis=0)).cumsum(axis=0)
    path = torch.from_numpy((path - path.mean(axis=0)) * random.uniform(4, 24) / np.ptp(path, axis=0).max()).float()
    waves = [
        torch.exp(-2j * math.pi * each.flatten()[:, None] * path[:, axis]) for axis, each in enumerate((down, across))
    ]
    lens = (-2 * (math.pi * random.uniform(0.2, 0.7)) ** 2 * (down.square() + across.square())).exp()
    return waves[0] @ waves[1].T / len(path) * lens
