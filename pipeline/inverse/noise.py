"""Measurement noise, in the units of y. Nothing is clipped."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import BeforeValidator, Field, NonNegativeFloat, SerializeAsAny, model_validator
from torch import Tensor

from pipeline.errors import BadRow, Refused
from pipeline.inverse.spectrum import idct
from pipeline.settings import Extensible, default_kind

if TYPE_CHECKING:
    from numpy.random import Generator

BANDS = 8
_SIGMA = "The standard deviation, in the units of y. On [0, 1], 25 levels in 255 are 0.098."
_PEAK = "The expected count at intensity 1. y is counts / peak."


class Noise(Extensible):
    """Subclass this with a `kind` and a `variance`. The other methods have defaults."""

    kinds: ClassVar[dict[str, Any]] = {}
    allows_variants: ClassVar[bool] = True

    @abstractmethod
    def variance(self, y: Tensor) -> Tensor:
        """The variance of each value's noise, in the shape of `y`, which stands in for the noise-free measurement."""

    def corrupt(self, clean: Tensor, generator: "Generator") -> Tensor:
        """For `degrade`, a measurement with this noise. By default the noise is Gaussian, of that variance."""
        white = torch.from_numpy(generator.standard_normal(clean.shape)).to(clean)
        return clean + self.variance_like(clean).sqrt() * white

    def variance_like(self, y: Tensor) -> Tensor:
        """`variance` with the shape, type and device of `y`, though a plugin may give one number, or its own map."""
        return torch.as_tensor(self.variance(y)).to(y).expand_as(y)

    def times(self, factor: float) -> Self:
        """For `strength`, this noise with so many times the standard deviation."""
        if factor != 1:
            raise Refused(f'the noise "{self.kind}" cannot be scaled. Leave out strength, or give it a method times.')
        return self

    def as_gaussian(self) -> "Gaussian | None":
        """This noise if it is Gaussian and does not depend on the signal, so that a denoiser can take it."""
        return None


class Gaussian(Noise):
    """White noise of one standard deviation everywhere."""

    kind: Literal["gaussian"] = "gaussian"
    sigma: float = Field(ge=0, le=1e12, description=_SIGMA)

    is_white: ClassVar[bool] = True

    def as_gaussian(self) -> "Gaussian | None":
        return self

    def power(self, like: Tensor) -> Tensor:
        """(C, H, W): the variance of each DCT coefficient of such images, over sigma². It says how to whiten."""
        return like.new_ones(like.shape[1:])

    def describes(self, channels: int) -> bool:
        """Whether `power` is known for images of so many channels."""
        return True

    def peak_power(self) -> float:
        """The largest value that `power` can have."""
        return 1.0

    def from_white(self, white: Tensor) -> Tensor:
        """This noise, made from standard normal values."""
        return self.sigma * white

    def corrupt(self, clean: Tensor, generator: "Generator") -> Tensor:
        return clean + self.from_white(torch.from_numpy(generator.standard_normal(clean.shape)).to(clean))

    def variance(self, y: Tensor) -> Tensor:
        return y.new_full((), self.sigma**2).expand_as(y)

    def times(self, factor: float) -> Self:
        return self.model_copy(update={"sigma": self.sigma * factor})


class Grain(Gaussian):
    """Spatially correlated Gaussian noise, such as film grain. Solvers other than `auto` take it as white."""

    kind: Literal["grain"] = "grain"  # type: ignore[assignment]
    spectrum: tuple[Annotated[tuple[NonNegativeFloat, ...], Field(min_length=BANDS, max_length=BANDS)], ...] = Field(
        min_length=1,
        max_length=4,
        description=f"For each colour component, the power at 1/16 to {BANDS}/16 cycles a pixel, over sigma².",
    )

    is_white: ClassVar[bool] = False

    @model_validator(mode="after")
    def _has_power(self) -> Self:
        if not any(map(any, self.spectrum)):
            raise ValueError("spectrum is all zero. For no noise, use gaussian with sigma 0")
        return self

    def power(self, like: Tensor) -> Tensor:
        channels, height, width = like.shape[-3:] if like.ndim == 4 else (0, 0, 0)
        if not self.describes(channels):
            raise BadRow(f"noise.spectrum is for {len(self.spectrum)} channels, but y_shape is {list(like.shape[1:])}.")
        down, across = (torch.arange(side).to(like) * (8 / side) for side in (height, width))
        band = down[:, None].hypot(across).sub_(1).clamp_(0, BANDS - 1)
        power = like.new_zeros(channels, height, width)
        for index, values in enumerate(like.new_tensor(self.spectrum).T):
            power.addcmul_(values[:, None, None], (band - index).abs_().neg_().add_(1).clamp_min_(0))
        return power

    def describes(self, channels: int) -> bool:
        return channels == len(self.spectrum)

    def peak_power(self) -> float:
        return max(map(max, self.spectrum))

    def from_white(self, white: Tensor) -> Tensor:
        return idct(self.sigma * white * self.power(white).sqrt())


class Poisson(Noise):
    """Shot noise: each value is a count of photons."""

    kind: Literal["poisson"] = "poisson"
    peak: float = Field(ge=1e-6, le=1e12, description=_PEAK)

    def corrupt(self, clean: Tensor, generator: "Generator") -> Tensor:
        means = clean.double().clamp_min(0) * self.peak
        # NumPy draws counts as 64-bit integers.
        if not (means <= 1e18).all():
            raise BadRow(
                f"a measurement of {clean.max():.3g} at peak {self.peak:g} has no Poisson count. "
                "Keep it finite, and its product with peak below 1e18."
            )
        counts = generator.poisson(means.numpy(force=True))
        return torch.from_numpy(counts / self.peak).to(clean)

    def variance(self, y: Tensor) -> Tensor:
        """A count stands in for its own mean, and is taken as at least one."""
        return y.clamp_min(1 / self.peak) / self.peak

    def times(self, factor: float) -> Self:
        return self.model_copy(update={"peak": self.peak / max(factor, 1e-6) ** 2})


class PoissonGaussian(Noise):
    """Shot noise, then read noise."""

    kind: Literal["poisson_gaussian"] = "poisson_gaussian"
    peak: float = Field(ge=1e-6, le=1e12, description=_PEAK)
    sigma: float = Field(ge=0, le=1e12, description=_SIGMA)

    def corrupt(self, clean: Tensor, generator: "Generator") -> Tensor:
        return Gaussian(sigma=self.sigma).corrupt(Poisson(peak=self.peak).corrupt(clean, generator), generator)

    def variance(self, y: Tensor) -> Tensor:
        return Poisson(peak=self.peak).variance(y) + self.sigma**2

    def times(self, factor: float) -> Self:
        return self.model_copy(
            update={"peak": Poisson(peak=self.peak).times(factor).peak, "sigma": self.sigma * factor}
        )


AnyNoise = Annotated[SerializeAsAny[Noise], BeforeValidator(Noise.parse), default_kind("gaussian")]
