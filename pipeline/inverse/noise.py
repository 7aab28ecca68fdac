"""Measurement noise, in the units of y. Nothing is clipped."""

from abc import abstractmethod
from operator import not_
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import BeforeValidator, Field, NonNegativeFloat, SerializeAsAny, model_validator
from torch import Tensor

from pipeline.errors import BadRow, Refused
from pipeline.inverse.spectrum import idct
from pipeline.settings import Extensible, default_kind

if TYPE_CHECKING:
    from numpy.random import Generator

BANDS = 8
FREQUENCIES = (0.25, 0.5, *range(1, BANDS + 1))
"""Where measured grain has its power given, in sixteenths of a cycle a pixel."""
_SIGMA = "The standard deviation, in the units of y. On [0, 1], 25 levels in 255 are 0.098."
_PEAK = "The expected count at intensity 1. y is counts / peak."
_NEIGHBOURHOOD, _REGION_KNOTS = 7, 9

_Factors = Annotated[tuple[Annotated[float, Field(ge=0.01, le=100)], ...], Field(max_length=64)]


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

    def within(self, rows: tuple[float, float], columns: tuple[float, float]) -> Self:
        """The noise of a window, which starts and ends at these fractions of the picture's height and width."""
        return self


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

    def level(self, y: Tensor) -> Tensor | None:
        """(B, 1, H, W): the standard deviation at each pixel of these images, over sigma. None if it is even."""
        return None

    def from_white(self, white: Tensor) -> Tensor:
        """This noise, made from standard normal values."""
        return self.sigma * white

    def corrupt(self, clean: Tensor, generator: "Generator") -> Tensor:
        noise = self.from_white(torch.from_numpy(generator.standard_normal(clean.shape)).to(clean))
        return clean + (noise if (level := self.level(clean)) is None else noise * level)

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
    coarse: tuple[Annotated[tuple[NonNegativeFloat, ...], Field(min_length=2, max_length=2)], ...] = Field(
        (), exclude_if=not_, description="The same at 1/64 and 1/32 cycles a pixel. By default it is as at 1/16."
    )
    by_brightness: _Factors = Field(
        (), exclude_if=not_, description="Factors on sigma, at even steps of brightness from black to white."
    )
    by_region: tuple[_Factors, ...] = Field(
        (),
        max_length=64,
        exclude_if=not_,
        description="Factors on sigma, on an even grid from corner to corner of the picture, row by row.",
    )

    is_white: ClassVar[bool] = False

    @model_validator(mode="after")
    def _has_power(self) -> Self:
        if not any(map(any, self.spectrum)):
            raise ValueError("spectrum is all zero. For no noise, use gaussian with sigma 0")
        if self.coarse and len(self.coarse) != len(self.spectrum):
            raise ValueError(f"coarse needs a pair of powers for each of spectrum's {len(self.spectrum)} components")
        if len({len(row) for row in self.by_region}) > 1 or not all(self.by_region):
            raise ValueError("by_region needs rows of one length, with at least one factor in each")
        return self

    def power(self, like: Tensor) -> Tensor:
        channels, height, width = like.shape[-3:] if like.ndim == 4 else (0, 0, 0)
        if not self.describes(channels):
            raise BadRow(f"noise.spectrum is for {len(self.spectrum)} channels, but y_shape is {list(like.shape[1:])}.")
        down, across = (torch.arange(side).to(like) * (8 / side) for side in (height, width))
        radius, table = down[:, None].hypot(across), like.new_tensor(self.spectrum)
        band = (radius - 1).clamp_(0, BANDS - 1)
        if self.coarse:
            band += radius.clamp_(FREQUENCIES[0], 1).log2_().add_(2)
            table = torch.cat([like.new_tensor(self.coarse), table], dim=1)
        power = like.new_zeros(channels, height, width)
        for index, values in enumerate(table.T):
            power.addcmul_(values[:, None, None], (band - index).abs_().neg_().add_(1).clamp_min_(0))
        return power

    def describes(self, channels: int) -> bool:
        return channels == len(self.spectrum)

    def peak_power(self) -> float:
        return max(map(max, self.spectrum + self.coarse))

    def level(self, y: Tensor) -> Tensor | None:
        if not (self.by_brightness or self.by_region):
            return None
        regions = y.new_tensor(self.by_region or ((1,),))[None, None]
        level = F.interpolate(regions, y.shape[2:], mode="bilinear", align_corners=True)
        curve, reach = y.new_tensor(self.by_brightness or (1,)), _NEIGHBOURHOOD // 2
        brightness = F.avg_pool2d(F.pad(y.mean(dim=1, keepdim=True), (reach,) * 4, "replicate"), _NEIGHBOURHOOD, 1)
        place = brightness.nan_to_num_().clamp_(0, 1).mul_(len(curve) - 1)
        return level * curve[place.long()].lerp(curve[place.ceil().long()], place.frac())

    def within(self, rows: tuple[float, float], columns: tuple[float, float]) -> Self:
        if not self.by_region:
            return self
        down, across = (2 * torch.linspace(*each, _REGION_KNOTS) - 1 for each in (rows, columns))
        places = torch.stack(torch.meshgrid(across, down, indexing="xy"), dim=2)
        part = F.grid_sample(torch.tensor(self.by_region)[None, None], places[None], "bilinear", "border", True)
        return self.model_copy(update={"by_region": tuple(map(tuple, part[0, 0].tolist()))})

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
