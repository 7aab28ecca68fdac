"""What a denoiser may be told beyond σ: how the noise varies by frequency and by place, and what is missing.

Every part is optional. With none of them the noise is white and even, and the denoiser is a plain score model.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor

from pipeline.diffusion.denoiser import Denoiser
from pipeline.settings import Settings

BINS = 32
"""A spectrum has this many bins each way, which divide the frequencies from 0 to 1/2 cycle a pixel evenly."""
ROUNDING_STD = 2 / 255 / 12**0.5
"""The error of 8 bits, on [-1, 1]. An image without noise is given this σ."""
HOLE_STD = 0.2
"""The typical error of `interpolate_holes` in a photograph, on [-1, 1]."""


class NoiseMix(Settings):
    """The shares of the training examples that get something other than white noise."""

    real: float = Field(
        0,
        ge=0,
        le=1,
        description="The share with noise like that of scans and cameras: coarse, coloured, dependent on "
        "brightness, clipped, and through JPEG.",
    )
    holes: float = Field(0, ge=0, le=1, description="The share with missing pixels.")
    blur: float = Field(
        0, ge=0, le=1, description="The share that is blurred or shrunk, and then restored by a Wiener filter."
    )

    @model_validator(mode="after")
    def _leaves_white_noise(self) -> "NoiseMix":
        if self.total() > 0.9 + 1e-9:
            raise ValueError(
                f"real, holes and blur add up to {self.total():g}. Keep that to 0.9 at most, since a score model "
                "needs examples with white noise too"
            )
        return self

    def total(self) -> float:
        return self.real + self.holes + self.blur


class NoiseProfile(NamedTuple):
    """For images (B, C, H, W) on [-1, 1]. The C of a spectrum counts colour components, as the DCT has them."""

    spectrum: Tensor | None = None
    """(B, C, BINS, BINS): the noise's power, over σ²."""
    lost: Tensor | None = None
    """(B, C, BINS, BINS): the expected power of the detail that a filter has taken from the image."""
    level: Tensor | None = None
    """(B, 1, H, W): the noise's standard deviation at each pixel, over σ."""
    holes: Tensor | None = None
    """(B, 1, H, W): 1 where the image holds only the guess of `interpolate_holes`, and else 0."""
    clipped: Tensor | None = None
    """(B, C, H, W): 1 where a noisy value was cut off at black or white, and else 0."""

    def by_place(self, change: Callable[[Tensor], Tensor]) -> "NoiseProfile":
        """The profile of an image that is cropped, padded or flipped by `change`."""
        maps = (each if each is None else change(each) for each in (self.level, self.holes, self.clipped))
        return NoiseProfile(self.spectrum, self.lost, *maps)

    def each(self, change: Callable[[Tensor], Tensor]) -> "NoiseProfile":
        """With `change` applied to every part, to choose rows, to transpose, or to move to a device."""
        return NoiseProfile(*(part if part is None else change(part) for part in self))


def told(denoiser: Denoiser, profile: NoiseProfile | None) -> Denoiser:
    """A denoiser that takes `profile=`, with this one bound to it. With none, any denoiser stays as it is."""
    return denoiser if profile is None else partial(denoiser, profile=profile)  # type: ignore[call-arg]


def binned(power: Tensor) -> Tensor:
    """A power for each DCT coefficient, (…, H, W), as a profile's spectrum."""
    return F.adaptive_avg_pool2d(power, BINS)
