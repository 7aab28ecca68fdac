"""Removing noise alone, which is what a prior was trained to do. Images are on [-1, 1]."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.diffusion.denoiser import Denoiser, level
from pipeline.diffusion.randomness import NoiseSource
from pipeline.diffusion.samplers.base import OnProgress
from pipeline.diffusion.sde import Process
from pipeline.inverse.noise import Gaussian, Grain
from pipeline.inverse.spectrum import dct, idct

_LEAST_SHARE = 0.42
"""Grain is filled up with noise to this share of its highest level. Making it white would else blow up fine detail."""
_TOLD_SHARE = 0.6
"""The standard deviation after whitening, as a fraction of the grain's spectral peak."""


def white_level(noise: Gaussian | Grain) -> float:
    """The sigma that the denoiser is given, on [-1, 1]: that of the noise, after any whitening."""
    peak = math.sqrt(max(map(max, noise.spectrum))) * _TOLD_SHARE if isinstance(noise, Grain) else 1
    return 2 * noise.sigma * peak


def down_to_no_noise(denoiser: Denoiser, sde: Process, noise: Gaussian | Grain) -> Denoiser:
    """For noise below the prior's lowest level: Tweedie's formula, with the score at that level."""
    own, lowest = white_level(noise), sde.sigma_span[0]

    def below(noisy: Tensor, sigma: Tensor, label: Tensor | None = None) -> Tensor:
        return noisy.lerp(denoiser(noisy, level(noisy, lowest)), (own / lowest) ** 2)

    return below if own < lowest else denoiser


def denoise(
    denoiser: Denoiser, y: Tensor, noise: Gaussian | Grain, passes: int, draw: NoiseSource, on_progress: OnProgress
) -> Tensor:
    """The mean of some passes, each with the image turned and shifted in another way.

    A filter makes grain white, the filtered image is denoised, and the filter is undone.
    """
    sigma, total, fill = white_level(noise), torch.zeros_like(y), None
    if isinstance(noise, Grain):
        share = noise.power(y).div_(max(map(max, noise.spectrum)))
        wanted = (1 - share).mul_(_LEAST_SHARE**2)
        gain = share.add_(wanted).rsqrt_().mul_(_TOLD_SHARE)
        wanted = wanted.sqrt_().mul_(gain).mul_(sigma / _TOLD_SHARE)
        # The image's mean stays, so that it is still of the brightness that the prior knows.
        gain[:, 0, 0] = 1
        y = idct(dct(y).mul_(gain))
    for index in range(passes):
        if isinstance(noise, Grain):
            # The second of a pair takes back most of what the first one's noise left.
            fill = fill.neg_() if fill is not None and index % 2 else idct(draw(y).mul_(wanted))
        total += _turned(denoiser, y if fill is None else y + fill, sigma, index)
        on_progress((index + 1) / passes)
    del y, fill
    total /= passes
    return idct(dct(total).div_(gain)) if isinstance(noise, Grain) else total


def _turned(denoiser: Denoiser, noisy: Tensor, sigma: float, index: int) -> Tensor:
    flips, shift = [axis for axis, bit in ((2, 2), (3, 4)) if index & bit], index % min(4, *noisy.shape[2:])
    noisy = noisy.flip(flips) if flips else noisy
    noisy = noisy.mT if index % 2 else noisy
    noisy = F.pad(noisy, (shift, 0, shift, 0), "reflect") if shift else noisy
    mean = denoiser(noisy, level(noisy, sigma))[..., shift:, shift:]
    mean = mean.mT if index % 2 else mean
    return mean.flip(flips) if flips else mean


def unclipped(mean: Tensor, sigma: float) -> Tensor:
    """On [0, 1]. A file cuts its noise off at black and white, which moves a denoised image towards grey."""
    x = torch.linspace(0, 1, 257, dtype=torch.float64)

    def above(edge: float) -> Tensor:
        """E[max(x + noise - edge, 0)] for each x."""
        t = (x - edge) / sigma
        return sigma * (t * torch.special.ndtr(t) + (-t.square() / 2).exp() / math.sqrt(2 * math.pi))

    moved = (above(0) - above(1)).to(mean)
    result = torch.empty_like(mean)
    for plane, into in zip(mean.flatten(0, -3), result.flatten(0, -3), strict=True):
        upper = torch.searchsorted(moved, plane.contiguous(), out_int32=True).clamp_(1, 256)
        low, high = moved[upper - 1], moved[upper]
        into.copy_(((plane - low) / (high - low)).add_(upper - 1).div_(256).clamp_(0, 1))
    return result
