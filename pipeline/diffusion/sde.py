"""Forward processes dx = f(t) x dt + g(t) dw, whose kernel is N(mu_t x0, gamma_t² I).

Song et al., Score-Based Generative Modeling through SDEs; Ho et al., DDPM; Karras et al., EDM.
Times are float64 tensors: near t = 0, float32 loses gamma altogether.
"""

import functools
import math
from abc import abstractmethod
from typing import Annotated, Literal, NamedTuple, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from pipeline.settings import Settings, default_kind


class Coefficients(NamedTuple):
    """A process at one time, as plain numbers, so that a step never reads from the device."""

    t: float
    mu: float
    sigma: float
    f: float
    g2: float


class Process(Settings):
    @property
    @abstractmethod
    def span(self) -> tuple[float, float]:
        """The first and the last time that models are trained and sampled on."""

    @abstractmethod
    def gamma(self, t: Tensor) -> Tensor: ...

    @abstractmethod
    def g2(self, t: Tensor) -> Tensor: ...

    @abstractmethod
    def time(self, sigma: Tensor) -> Tensor:
        """The inverse of `sigma`."""

    def mu(self, t: Tensor) -> Tensor:
        return torch.ones_like(t)

    def f(self, t: Tensor) -> Tensor:
        return torch.zeros_like(t)

    def sigma(self, t: Tensor) -> Tensor:
        """The noise level that a denoiser sees in x_t / mu_t."""
        return self.gamma(t) / self.mu(t)

    @property
    def sigma_span(self) -> tuple[float, float]:
        """The noise levels at the ends of `span`."""
        lowest, highest = self.sigma(torch.tensor(self.span, dtype=torch.float64)).tolist()
        return lowest, highest

    @property
    def start_std(self) -> float:
        """Sampling starts from x_T ~ N(0, start_std² I)."""
        return 1.0

    def training_time(self, uniform: Tensor) -> Tensor:
        """Times to train on, from uniform numbers on [0, 1)."""
        first, last = self.span
        return first + (last - first) * uniform

    def grid(self, steps: int) -> Tensor:
        """The falling times at which `steps` steps start. The last step goes to the clean image."""
        first, last = self.span
        return first + (last - first) * torch.arange(steps, 0, -1, dtype=torch.float64) / steps

    def power_grid(self, steps: int, sigma_min: float = 0.002, sigma_max: float = math.inf) -> Tensor:
        """Times whose levels are spaced by the power 7 (EDM, eq. 5), within what this process covers."""
        lowest, highest = self.sigma_span
        top = min(sigma_max, highest)
        bottom = min(max(sigma_min, lowest), top / 2)
        levels = torch.linspace(top ** (1 / 7), bottom ** (1 / 7), steps, dtype=torch.float64) ** 7
        return self.time(levels).clamp(*self.span)

    def power_levels(self, steps: int, sigma_min: float, sigma_max: float) -> list[float]:
        """The falling noise levels of `power_grid`."""
        return self.sigma(self.power_grid(steps, sigma_min, sigma_max)).tolist()

    def along(self, times: Tensor) -> list[Coefficients]:
        columns = (times, self.mu(times), self.sigma(times), self.f(times), self.g2(times))
        return [Coefficients(*row) for row in torch.stack(columns, dim=1).tolist()]


class _LinearBeta(Process):
    beta_min: float = Field(0.1, gt=0, le=100, description="β at t = 0.")
    beta_max: float = Field(20.0, gt=0, le=100, description="β at t = 1.")

    @model_validator(mode="after")
    def _rises(self) -> Self:
        if self.beta_max < self.beta_min:
            raise ValueError(f"beta_max ({self.beta_max}) must be at least beta_min ({self.beta_min})")
        return self

    def beta(self, t: Tensor) -> Tensor:
        return self.beta_min + (self.beta_max - self.beta_min) * t

    def integral(self, t: Tensor) -> Tensor:
        """B(t), the integral of β from 0."""
        return self.beta_min * t + (self.beta_max - self.beta_min) * t**2 / 2

    def _time_of_integral(self, integral: Tensor) -> Tensor:
        # The root of the quadratic, in the form that does not cancel near 0.
        slope = self.beta_max - self.beta_min
        return 2 * integral / (self.beta_min + (self.beta_min**2 + 2 * slope * integral).sqrt())

    def mu(self, t: Tensor) -> Tensor:
        return (-self.integral(t) / 2).exp()

    def f(self, t: Tensor) -> Tensor:
        return -self.beta(t) / 2


class VP(_LinearBeta):
    """Variance preserving."""

    kind: Literal["vp"] = "vp"

    @property
    def span(self) -> tuple[float, float]:
        return 1e-5, 1.0

    def gamma(self, t: Tensor) -> Tensor:
        return (-torch.expm1(-self.integral(t))).sqrt()

    def g2(self, t: Tensor) -> Tensor:
        return self.beta(t)

    def time(self, sigma: Tensor) -> Tensor:
        return self._time_of_integral(torch.log1p(sigma**2))


class SubVP(_LinearBeta):
    """Like VP, with less variance at every time."""

    kind: Literal["subvp"] = "subvp"

    @property
    def span(self) -> tuple[float, float]:
        return 1e-3, 1.0

    def gamma(self, t: Tensor) -> Tensor:
        return -torch.expm1(-self.integral(t))

    def g2(self, t: Tensor) -> Tensor:
        return -self.beta(t) * torch.expm1(-2 * self.integral(t))

    def time(self, sigma: Tensor) -> Tensor:
        return self._time_of_integral(2 * torch.asinh(sigma / 2))


class _Exploding(Process):
    sigma_min: float
    sigma_max: float

    @model_validator(mode="after")
    def _rises(self) -> Self:
        if self.sigma_max <= self.sigma_min:
            raise ValueError(f"sigma_max ({self.sigma_max}) must be above sigma_min ({self.sigma_min})")
        return self

    @property
    def start_std(self) -> float:
        return self.sigma_max


class VE(_Exploding):
    """Variance exploding. As is usual, gamma is sigma: the data count as already having noise of sigma_min."""

    kind: Literal["ve"] = "ve"
    sigma_min: float = Field(0.01, gt=0, description="The lowest noise level, on [-1, 1].")
    sigma_max: float = Field(50.0, gt=0, description="The highest: about the largest distance between two images.")

    @property
    def span(self) -> tuple[float, float]:
        return 0.0, 1.0

    def gamma(self, t: Tensor) -> Tensor:
        return self.sigma_min * (self.sigma_max / self.sigma_min) ** t

    def g2(self, t: Tensor) -> Tensor:
        return 2 * math.log(self.sigma_max / self.sigma_min) * self.gamma(t) ** 2

    def time(self, sigma: Tensor) -> Tensor:
        return (sigma / self.sigma_min).log() / math.log(self.sigma_max / self.sigma_min)


class EDM(_Exploding):
    """Time is the noise level."""

    kind: Literal["edm"] = "edm"
    sigma_min: float = Field(0.002, gt=0, description="The lowest noise level, on [-1, 1].")
    sigma_max: float = Field(80.0, gt=0, description="The highest: about the largest distance between two images.")
    log_mean: float = Field(-1.2, ge=-10, le=10, description="Of ln σ in training. -1.7 suits restoration.")
    log_std: float = Field(1.2, gt=0, le=10, description="The standard deviation of ln σ in training.")

    @property
    def span(self) -> tuple[float, float]:
        return self.sigma_min, self.sigma_max

    def gamma(self, t: Tensor) -> Tensor:
        return t

    def g2(self, t: Tensor) -> Tensor:
        return 2 * t

    def time(self, sigma: Tensor) -> Tensor:
        return sigma

    def training_time(self, uniform: Tensor) -> Tensor:
        return (self.log_std * torch.special.ndtri(uniform) + self.log_mean).exp().clamp(*self.span)

    def grid(self, steps: int) -> Tensor:
        return self.power_grid(steps, self.sigma_min)


Beta = Annotated[float, Field(gt=0, lt=1)]


class DDPM(Process):
    """The discrete chain. Step k of T is the time k / T, and ln ᾱ is linear in between."""

    kind: Literal["ddpm"] = "ddpm"
    timesteps: int = Field(1000, ge=2, le=100_000, description="The length T of the chain.")
    beta_start: Beta = Field(1e-4, description="β of the first step. It rises linearly.")
    beta_end: Beta = Field(0.02, description="β of the last step.")
    betas: tuple[Beta, ...] | None = Field(None, description="All T values of β, in place of the linear schedule.")
    variance: Literal["small", "large"] = Field(
        "small", description="Of an ancestral step: the posterior's, or β. Learned variance overrides it."
    )

    @model_validator(mode="after")
    def _one_beta_a_step(self) -> Self:
        if self.betas is not None and len(self.betas) != self.timesteps:
            raise ValueError(f"betas has {len(self.betas)} values, but timesteps is {self.timesteps}")
        return self

    @property
    def span(self) -> tuple[float, float]:
        return 1 / self.timesteps, 1.0

    @property
    def integrals(self) -> Tensor:
        """-ln ᾱ after 0, 1, …, T steps."""
        return _integrals(self)

    def _locate(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """-ln ᾱ and its slope. At a whole step, the slope is that of the step that ends there."""
        position = t * self.timesteps
        step = (position - 1e-9).ceil().long().clamp(1, self.timesteps)
        rise = self.integrals[step] - self.integrals[step - 1]
        return self.integrals[step] + (position - step) * rise, rise * self.timesteps

    def mu(self, t: Tensor) -> Tensor:
        return (-self._locate(t)[0] / 2).exp()

    def gamma(self, t: Tensor) -> Tensor:
        return (-torch.expm1(-self._locate(t)[0])).sqrt()

    def f(self, t: Tensor) -> Tensor:
        return -self.g2(t) / 2

    def g2(self, t: Tensor) -> Tensor:
        return self._locate(t)[1]

    def time(self, sigma: Tensor) -> Tensor:
        return fractional_step(self.integrals, sigma) / self.timesteps

    def training_time(self, uniform: Tensor) -> Tensor:
        return ((uniform * self.timesteps).floor() + 1) / self.timesteps

    def grid(self, steps: int) -> Tensor:
        """Whole steps of the chain, evenly skipped. With more steps than the chain has, fractional ones."""
        if steps > self.timesteps:
            return torch.linspace(1, self.span[0], steps, dtype=torch.float64)
        return (torch.arange(steps, 0, -1, dtype=torch.float64) * self.timesteps / steps).round() / self.timesteps


@functools.lru_cache(maxsize=8)
def _integrals(chain: DDPM) -> Tensor:
    if chain.betas is None:
        betas = torch.linspace(chain.beta_start, chain.beta_end, chain.timesteps, dtype=torch.float64, device="cpu")
    else:
        betas = torch.tensor(chain.betas, dtype=torch.float64, device="cpu")
    return torch.cat([betas.new_zeros(1), -torch.log1p(-betas).cumsum(0)])


def fractional_step(integrals: Tensor, sigma: Tensor) -> Tensor:
    """Where on 0 … T a chain with these `DDPM.integrals` has the level sigma. It runs on the tensors' device."""
    integral = torch.log1p(sigma.to(integrals.dtype) ** 2)
    step = torch.searchsorted(integrals, integral).clamp(1, len(integrals) - 1)
    return step + (integral - integrals[step]) / (integrals[step] - integrals[step - 1])


AnyProcess = Annotated[VP | SubVP | VE | DDPM | EDM, Field(discriminator="kind"), default_kind("edm")]
