"""The Wiener filter for a convolution that may be followed by subsampling (Zhao et al., 2016), and its error.

Everything is on the frequency grid of a 2-D FFT, for images that are periodic and on [-1, 1]. Channels are colour
components, as the DCT has them.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pipeline.diffusion.denoiser import per_row
from pipeline.diffusion.noise_profile import NoiseProfile, binned
from pipeline.inverse.spectrum import colour_basis


@dataclass(frozen=True)
class WienerFilter:
    response: Tensor
    """(B, 1, H, W): the convolution's frequency response."""
    factor: int
    power: Tensor
    """(C, H, W): the variance of the image around the mean that is assumed."""
    noise: Tensor
    """The variance of the measurement's noise at each of its own frequencies, or anything that broadcasts to that."""

    @cached_property
    def _passed(self) -> Tensor:
        return self.power * (self.response.real.square() + self.response.imag.square())

    @cached_property
    def _measured(self) -> Tensor:
        """The power of the image at each of y's frequencies, which is the mean of those that alias to it."""
        return self._passed.unflatten(2, (self.factor, -1)).unflatten(4, (self.factor, -1)).mean(dim=(2, 4))

    @cached_property
    def variance(self) -> Tensor:
        """The variance of y at each of its frequencies."""
        return self._measured + self.noise

    def _tiled(self, values: Tensor) -> Tensor:
        return values.repeat(1, 1, self.factor, self.factor) if self.factor > 1 else values

    @cached_property
    def _inverse(self) -> Tensor:
        return self._tiled(1 / self.variance)

    @cached_property
    def _filter(self) -> Tensor:
        half = ..., slice(self.response.shape[3] // 2 + 1)
        return self.response[half].conj() * (self.power[half] * self._inverse[half])

    def __call__(self, y: Tensor) -> Tensor:
        """The posterior mean of the images, less their assumed mean, given y less that mean's measurement."""
        colours, size = colour_basis(y), self.response.shape[2:]
        y = torch.einsum("kc,bchw->bkhw", colours, y)
        spectrum = torch.fft.rfft2(y) if self.factor == 1 else self._tiled(torch.fft.fft2(y))
        x = torch.fft.irfft2(spectrum[..., : size[1] // 2 + 1] * self._filter, size)
        return torch.einsum("kc,bkhw->bchw", colours, x)

    def measure(self, x: Tensor) -> Tensor:
        """What the periodic images give without noise."""
        blurred = torch.fft.irfft2(torch.fft.rfft2(x) * self.response[..., : x.shape[3] // 2 + 1], x.shape[2:])
        return blurred[..., :: self.factor, :: self.factor]

    def error(
        self, noise: Tensor, lost_as_noise: float = 0.0, lost_as_lost: float = 1.0
    ) -> tuple[Tensor, NoiseProfile]:
        """The result's σ and profile, if the measurement really has this `noise`, whatever the filter assumed.

        The other two arguments say how much of the lost detail's power goes into each of the profile's spectra.
        """
        gain = self._passed * self._inverse / self.factor**2
        squared = gain * self.power * self._inverse
        amplified = _quadrant(squared * self._tiled(noise.expand_as(self._measured)))
        # Subsampling also adds other frequencies' detail to each one, which is no noise either.
        aliased = (squared * self._tiled(self._measured) - gain.square() * self.power).clamp_min(0)
        lost = _quadrant((1 - gain).square() * self.power + aliased)
        spectrum = amplified + lost_as_noise * lost
        variance = spectrum.mean(dim=(1, 2, 3)).clamp_min(1e-12)
        return variance.sqrt(), NoiseProfile(spectrum / per_row(variance), lost_as_lost * lost)


def on_fft_grid(power: Tensor, height: int, width: int) -> Tensor:
    """A power for each DCT coefficient of an image half this size, laid out as the frequencies of its FFT."""
    down, across = (torch.arange(side, device=power.device) for side in (height, width))
    rows = down.minimum(height - down).clamp_max(power.shape[-2] - 1)
    return power.index_select(-2, rows).index_select(-1, across.minimum(width - across).clamp_max(power.shape[-1] - 1))


def _quadrant(power: Tensor) -> Tensor:
    """As a profile's spectrum, which does not tell the two diagonals apart."""
    height, width = (max(1, side // 2) for side in power.shape[2:])
    return (binned(power[..., :height, :width]) + binned(power[..., :height, -width:].flip(3))) / 2
