"""Deblurring and enlarging in a few passes, for a prior that can be told what a Wiener filter leaves.

Each step conditions on y in closed form, by FFT, and the network then removes that estimate's coloured noise and puts
back lost detail. The first step assumes only the images' spectrum. Later ones start from the network's last result.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.diffusion.denoiser import to_unit_range
from pipeline.diffusion.noise_profile import ROUNDING_STD
from pipeline.inverse.interpolation import interpolate_holes
from pipeline.inverse.operators.blur import Blur, before_mask, fast_length
from pipeline.inverse.operators.mask import Mask
from pipeline.inverse.plan import Annealed, StageContext
from pipeline.inverse.problem import Problem
from pipeline.inverse.solvers.auto.anneal import spectral_covariance
from pipeline.inverse.solvers.auto.ensemble import flipped_and_shifted
from pipeline.inverse.solvers.conditioning import conjugate_gradients
from pipeline.inverse.spectrum import colour_basis, natural_spectrum, power_like
from pipeline.inverse.wiener import WienerFilter, on_fft_grid
from pipeline.networks.architectures.shrinkage import mirrored

_PRECONDITIONER_RANGE = 100
"""The preconditioner is y's own covariance, with its spectrum capped at this many times its least value."""


@dataclass(frozen=True)
class Deconvolve(Annealed):
    """The sigmas are those of the steps after the first: each says how far off the last result may be."""

    name: ClassVar[str] = "deconvolve"
    first_noise: float
    """The first filter assumes this fraction of the noise's power. What it keeps of y, the network can still use."""
    early_noise_told: float
    """Before the last step, the network is told of this multiple of it. Those results need only be a clean start."""
    lost_as_noise: float
    lost_as_lost: float
    """The second step tells the network of these fractions of the lost power. Later ones tell of none: it is back."""
    final_sigma: float
    """With this sigma, the result is fitted to y once more. 0 leaves it as the network gave it."""
    tolerance: float

    def __call__(self, context: StageContext, x: Tensor) -> Tensor:
        problem, wiener = context.problem, _wiener_filter(context)
        scene = problem.y.new_zeros(len(problem.y), problem.x_shape[0], *wiener.response.shape[2:])
        x, later = problem.blank(), replace(self, steps=max(1, self.steps - 1)).sigmas(context)
        for index in range(self.steps):
            if index == 0:
                step, lost = replace(wiener, noise=self.first_noise * wiener.noise), (0.0, 1.0)
            else:
                step = replace(wiener, power=spectral_covariance(wiener.power, later[index - 1]))
                lost = (self.lost_as_noise, self.lost_as_lost) if index == 1 else (0.0, 0.0)
            x = self._conditioned(problem, x, scene, step)
            told = self.early_noise_told if index < self.steps - 1 else 1.0
            sigma, profile = step.error(told * wiener.noise, *lost)
            x = flipped_and_shifted(context.denoiser, x, sigma, index, profile)
            context.on_step(index + 1)
        if self.final_sigma:
            step = replace(wiener, power=spectral_covariance(wiener.power, self.final_sigma))
            x = self._conditioned(problem, x, scene, step)
        return to_unit_range(x)

    def _conditioned(self, problem: Problem, x: Tensor, scene: Tensor, wiener: WienerFilter) -> Tensor:
        """`scene` is the last estimate over the FFT's whole period. It is updated, for what lies past the edges."""
        inside, blur = (..., slice(x.shape[2]), slice(x.shape[3])), before_mask(problem.operator)
        scene[inside] = x
        if any(isinstance(each, Blur) and each.open_edges for each in getattr(blur, "operators", (blur,))):
            misfit = 2 * problem.y - wiener.measure(scene + 1)[..., : problem.y.shape[2], : problem.y.shape[3]]
        else:
            misfit = 2 * problem.misfit(to_unit_range(x))
        holes = None
        if blur is not problem.operator:
            holes = 1 - Mask().observed(misfit, problem.tensors)
            misfit = interpolate_holes(misfit.where(holes == 0, 0), 1 - holes)
        scene += wiener(_extended(misfit, wiener, self.tolerance, holes))
        return scene[inside].clone()


def _extended(y: Tensor, wiener: WienerFilter, tolerance: float, holes: Tensor | None = None) -> Tensor:
    """y over the FFT's whole period, with its most likely values where it was not measured (Reeves, 2005).

    The filter then gives the exact posterior mean. Mirroring or tapering y would ring far into the picture, and
    so would a hole that was merely interpolated.
    """
    colours, size = colour_basis(y), wiener.variance.shape[2:]
    holes = torch.zeros_like(y[:1, :1]) if holes is None else holes
    unmeasured = F.pad(holes, (0, size[1] - y.shape[3], 0, size[0] - y.shape[2]), value=1)
    variance = wiener.variance[..., : size[1] // 2 + 1]
    precision, capped = 1 / variance, variance.minimum(_PRECONDITIONER_RANGE * variance.amin(dim=(2, 3), keepdim=True))

    def filtered(spectrum: Tensor, values: Tensor) -> Tensor:
        return torch.fft.irfft2(torch.fft.rfft2(values).mul_(spectrum), size).mul_(unmeasured)

    y = torch.einsum("kc,bchw->bkhw", colours, _periodic(y, size))
    y += conjugate_gradients(
        partial(filtered, precision), -filtered(precision, y), tolerance, partial(filtered, capped)
    )
    return torch.einsum("kc,bkhw->bchw", colours, y)


def _wiener_filter(context: StageContext) -> WienerFilter:
    problem, (channels, *sides) = context.problem, context.problem.x_shape
    noise, reach, y = problem.noise.as_gaussian(), problem.operator.reach(problem.tensors), problem.y
    assert noise is not None
    assert reach is not None
    factor = sides[0] // y.shape[2]
    measured = [2 * fast_length((side + 2 * reach // factor + 16) // 2) for side in y.shape[2:]]
    height, width = (factor * side for side in measured)
    down, across = (torch.fft.fftfreq(side, dtype=y.dtype, device=y.device) for side in (height, width))
    response = before_mask(problem.operator).frequency_response(problem.tensors, down, across)
    assert response is not None

    def halved(*size: int) -> Tensor:
        return y.new_empty(()).expand(1, channels, size[0] // 2, size[1] // 2)

    power = power_like(context.prior.spectrum or natural_spectrum(channels), halved(height, width))
    variance = on_fft_grid((2 * noise.sigma) ** 2 * noise.power(halved(*measured)), *measured)
    response = response.expand(len(y), 1, -1, -1)
    variance = variance.maximum((ROUNDING_STD * problem.scale).square())
    return WienerFilter(response, factor, on_fft_grid(power, height, width), variance)


def _periodic(images: Tensor, size: torch.Size) -> Tensor:
    """Extend the bottom and the right, fading from the mirror image of that edge to that of the opposite one."""
    for axis, total in zip((2, 3), size, strict=True):
        length = images.shape[axis]
        gap = total - length
        index = mirrored(length, gap, gap, images.device)
        after, before = images.index_select(axis, index[-gap:]), images.index_select(axis, index[:gap])
        fade = (2 * torch.linspace(0, 1, gap, dtype=images.dtype, device=images.device) - 0.5).clamp(0, 1)
        images = torch.cat([images, after.lerp(before, fade[:, None] if axis == 2 else fade)], dim=axis)
    return images
