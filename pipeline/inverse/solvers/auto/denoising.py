"""Stages that remove noise alone, which is what a prior was trained to do."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from pipeline.diffusion.denoiser import level, to_model_range, to_unit_range
from pipeline.inverse.channels import GreyAsColour
from pipeline.inverse.noise import Gaussian
from pipeline.inverse.plan import Nested, Stage, StageContext
from pipeline.inverse.solvers.auto.ensemble import flipped_and_shifted
from pipeline.inverse.spectrum import dct, idct


@dataclass(frozen=True)
class Denoise(Stage):
    """A self-ensemble: the mean of several denoised copies of y, each flipped and shifted in another way."""

    name: ClassVar[str] = "denoise"
    passes: int
    sigma: float

    def cost(self) -> int:
        return self.passes

    def __call__(self, context: StageContext, x: Tensor) -> Tensor:
        return to_unit_range(self._ensemble(context, to_model_range(context.problem.y)))

    def _ensemble(self, context: StageContext, y: Tensor, added_std: Tensor | None = None) -> Tensor:
        """On [-1, 1]. Each copy gets noise whose DCT coefficients have the standard deviation `added_std`."""
        total, added, lowest = torch.zeros_like(y), None, context.prior.sde.sigma_span[0]
        for index in range(self.passes):
            if added_std is not None:
                # The second of an antithetic pair takes back most of what the first one's noise left.
                added = (
                    added.neg_()
                    if added is not None and index % 2
                    else idct(context.coefficient_noise(y).mul_(added_std))
                )
            noisy = y if added is None else y + added
            mean = flipped_and_shifted(context.denoiser, noisy, level(y, max(self.sigma, lowest)), index)
            # Below the prior's lowest sigma, Tweedie's formula takes the score at that one.
            total += noisy.lerp(mean, (self.sigma / lowest) ** 2) if self.sigma < lowest else mean
            del noisy, mean
            context.on_step(index + 1)
        return total.div_(self.passes)


@dataclass(frozen=True)
class DenoiseGrain(Denoise):
    """A filter and some added noise make the grain white, the image is denoised, and the filter is undone."""

    name: ClassVar[str] = "denoise_grain"
    floor: float
    whitened: float

    def __call__(self, context: StageContext, x: Tensor) -> Tensor:
        y, noise = context.problem.y, context.problem.noise.as_gaussian()
        assert noise is not None
        power = noise.power(y).div_(noise.peak_power())
        added = (1 - power).mul_(self.floor**2)
        whitening = power.add_(added).rsqrt_().mul_(self.whitened)
        added = added.sqrt_().mul_(whitening).mul_(self.sigma / self.whitened)
        # The image's mean stays, so that it is still of the brightness that the prior knows.
        whitening[:, 0, 0] = 1
        x = self._ensemble(context, idct(dct(to_model_range(y)).mul_(whitening)), added)
        return to_unit_range(idct(dct(x).div_(whitening)))


@dataclass(frozen=True)
class DenoiseMeasurement(Nested):
    """Denoise y, and give the stages that follow the result as their measurement, with white noise of `noise_left`."""

    name: ClassVar[str] = "denoise_measurement"
    noise_left: float
    scale: float = 1.0
    """y is a picture on [0, 1] once it is divided by this."""

    def __call__(self, context: StageContext, x: Tensor) -> Tensor:
        problem = context.problem
        y = torch.where(problem.observed, problem.y, problem.mean(problem.y)) / self.scale
        grey = y.shape[1] != problem.x_shape[0]
        picture = replace(problem.as_denoising(y), noise=problem.noise.times(1 / self.scale))
        y = self.execute(replace(context, denoiser=GreyAsColour(context.denoiser)) if grey else context, picture)
        context.problem = replace(problem, y=self.scale * y, noise=Gaussian(sigma=self.scale * self.noise_left))
        return y


@dataclass(frozen=True)
class Unclip(Stage):
    """Undo the shift towards grey that comes of noise being cut off at black and white."""

    name: ClassVar[str] = "unclip"
    noise: float

    def __call__(self, context: StageContext, x: Tensor) -> Tensor:
        return unclipped(x, self.noise)


def unclipped(mean: Tensor, sigma: float) -> Tensor:
    """The x on [0, 1] for which `mean` is E[clip(x + noise)], by interpolation in a table."""
    x = torch.linspace(0, 1, 257, dtype=torch.float64)

    def above(edge: float) -> Tensor:
        """E[max(x + noise - edge, 0)] for each x."""
        t = (x - edge) / sigma
        return sigma * (t * torch.special.ndtr(t) + (-t.square() / 2).exp() / math.sqrt(2 * math.pi))

    moved = (above(0) - above(1)).to(mean)
    # Contiguous, or flattening a channels-last batch would give a copy to write into.
    result = mean.new_empty(mean.shape)
    for plane, into in zip(mean.flatten(0, -3), result.flatten(0, -3), strict=True):
        upper = torch.searchsorted(moved, plane.contiguous(), out_int32=True).clamp_(1, 256)
        low, high = moved[upper - 1], moved[upper]
        into.copy_(((plane - low) / (high - low)).add_(upper - 1).div_(256).clamp_(0, 1))
    return result
