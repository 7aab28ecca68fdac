"""The mean power of images on [-1, 1], in an orthonormal DCT of colour, height and width.

It is stored for each colour component at the 32 frequencies 2^((j - 33) / 4) cycles per pixel, j = 0 … 31, so that it
fits any size. Between them it is linear in log power against log frequency, and beyond them it is constant.
"""

import functools
import math

import torch
from torch import Tensor

Spectrum = tuple[tuple[float, ...], ...]

_OCTAVES = (torch.arange(32, dtype=torch.float64) - 33) / 4
_LEAST_POWER = 1e-8
_CACHED_VALUES = 2**18
_LONGEST_MATRIX = 512
"""Up to this length a matrix product is quicker than an FFT."""


def dct(images: Tensor) -> Tensor:
    """The orthonormal DCT-II of (B, C, H, W) along its last three axes."""
    return _transform(images, inverse=False)


def idct(coefficients: Tensor) -> Tensor:
    return _transform(coefficients, inverse=True)


def colour_basis(images: Tensor) -> Tensor:
    """(C, C): its rows are the DCT's colour components, brightness first."""
    return _matrix(images.shape[1], images.dtype, images.device).T


def measure_spectrum(images: Tensor) -> Spectrum:
    """The stored form, from images (N, C, H, W) on [-1, 1]."""
    power = dct(images.float()).square().mean(dim=0).flatten(1).cpu().double()
    octaves = _octaves(*images.shape[2:]).flatten()
    _, band, counts = (4 * octaves).round().unique(return_inverse=True, return_counts=True)
    columns = torch.cat([octaves[None], power])
    means = columns.new_zeros(len(columns), len(counts)).index_add(1, band, columns) / counts
    stored = _interpolate(_OCTAVES, means[0], means[1:].clamp_min(_LEAST_POWER).log()).exp()
    # Four digits are more than the estimate holds, and keep the card readable.
    return tuple(tuple(float(f"{value:.4g}") for value in component) for component in stored.tolist())


def natural_spectrum(channels: int) -> Spectrum:
    """A power law for photographs, whose colour differences are far weaker than their brightness."""
    brightness = channels * 1e-3 * (2**_OCTAVES) ** -2.5
    return tuple(tuple((brightness * (0.03 if component else 1)).tolist()) for component in range(channels))


def power_like(spectrum: Spectrum, images: Tensor) -> Tensor:
    """(C, H, W): the mean square of each DCT coefficient of such images."""
    stored = torch.tensor(spectrum, dtype=torch.float64).clamp_min(_LEAST_POWER).log()
    stored, knots = (each.to(images.device, non_blocking=True) for each in (stored, _OCTAVES))
    octaves = _octaves(images.shape[2], images.shape[3], images.device)
    strips = octaves.split(max(1, _CACHED_VALUES // images.shape[3])) if images.is_cpu else [octaves]
    return torch.cat([_interpolate(strip, knots, stored).exp().to(images) for strip in strips], dim=1)


def bounded(power: Tensor, most: float) -> Tensor:
    """Cap the power at `most`, and scale all colour components alike, which avoids a colour cast."""
    return power * (most / power.amax(dim=0)).clamp_max(1)


def _octaves(height: int, width: int, device: torch.device | None = None) -> Tensor:
    """(H, W): log₂ of each coefficient's cycles per pixel. The mean counts as the lowest stored frequency."""
    down, across = (torch.arange(side, dtype=torch.float64, device=device) / (2 * side) for side in (height, width))
    return down[:, None].hypot(across).log2().clamp_min(_OCTAVES[0].item())


def _interpolate(at: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    """Each row of `values`, linear between the rising knots and constant beyond them."""
    above = torch.searchsorted(knots, at).clamp_max(len(knots) - 1)
    below = (above - 1).clamp_min(0)
    fraction = (at - knots[below]) / (knots[above] - knots[below]).clamp_min(1e-12)
    return values[:, below].lerp(values[:, above], fraction.clamp(0, 1))


def _transform(x: Tensor, inverse: bool) -> Tensor:
    if x.is_cpu and x.numel() > 4 * _CACHED_VALUES and not (x.requires_grad and torch.is_grad_enabled()):
        return _in_strips(x, inverse)
    x = _along_last(_along_last(x, inverse).mT, inverse).mT
    if x.shape[1] == 1:
        # On CUDA, torch would send this product of inner size 1 to Triton, which needs a C compiler.
        return x.clone(memory_format=torch.contiguous_format)
    colours = _matrix(x.shape[1], x.dtype, x.device)
    return ((colours if inverse else colours.T) @ x.flatten(2)).reshape(x.shape)


def _in_strips(x: Tensor, inverse: bool) -> Tensor:
    """The same, a few rows and then a few columns at a time. It takes no memory beside its result."""
    result, colours = torch.empty(x.shape, dtype=x.dtype), _matrix(x.shape[1], x.dtype, x.device)
    rows, columns = (max(1, _CACHED_VALUES * side // x.numel()) for side in x.shape[2:])
    for strip, into in zip(x.split(rows, dim=2), result.split(rows, dim=2), strict=True):
        mixed = ((colours if inverse else colours.T) @ strip.flatten(2)).reshape(strip.shape)
        into.copy_(_along_last(mixed, inverse))
    for strip in result.split(columns, dim=3):
        strip.copy_(_along_last(strip.mT.contiguous(), inverse).mT)
    return result


def _along_last(x: Tensor, inverse: bool) -> Tensor:
    length = x.shape[-1]
    if length > _LONGEST_MATRIX:
        return _by_fft(x, inverse)
    matrix = _matrix(length, x.dtype, x.device)
    return x @ (matrix.T if inverse else matrix)


def _by_fft(x: Tensor, inverse: bool) -> Tensor:
    """A cosine at the half samples is the real part of a Fourier term of twice the length, shifted by half a sample."""
    length = x.shape[-1]
    k = torch.arange(length, dtype=x.dtype, device=x.device)
    shift = torch.polar(((1 + (k > 0)).to(x.dtype) / length).sqrt(), k * (math.pi / (2 * length)))
    if inverse:
        # irfft counts every term but the first twice.
        return torch.fft.irfft(x * (shift / (1 + (k > 0))), 2 * length, norm="forward")[..., :length]
    return (torch.fft.rfft(x, 2 * length)[..., :length] * shift.conj()).real


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)
def _matrix(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Its columns are the basis vectors."""
    return _by_fft(torch.eye(length, dtype=torch.float64), inverse=False).contiguous().to(device, dtype)
