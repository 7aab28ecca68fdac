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

from pipeline.diffusion.denoiser import to_model_range, to_unit_range
from pipeline.diffusion.noise_profile import ROUNDING_STD
from pipeline.inverse.operators.blur import fast_length
from pipeline.inverse.plan import Annealed, StageContext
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
    tolerance: float

    def __call__(self, context: StageContext, x: Tensor) -> Tensor:
        problem, wiener = context.problem, _wiener_filter(context)
        sigmas = replace(self, steps=max(1, self.steps - 1)).sigmas(context)
        # The FFT's period is larger than the image, and the scene beyond the image's edges is estimated too.
        scene = problem.y.new_zeros(len(problem.y), problem.x_shape[0], *wiener.response.shape[2:])
        x = scene[..., : problem.x_shape[1], : problem.x_shape[2]]
        y = to_model_range(problem.y) + 1 - wiener.response[..., :1, :1].real
        for index in range(self.steps):
            step = replace(wiener, power=spectral_covariance(wiener.power, sigmas[index - 1])) if index else wiener
            misfit = y - step.measure(scene)[..., : y.shape[2], : y.shape[3]]
            if MIRROR and index:
                misfit = 2 * problem.misfit(to_unit_range(x))
            scene += step(_extended(misfit, step, self.tolerance))
            sigma, profile = step.error()
            profile = profile._replace(lost=profile.lost * LOST[min(index, 1)])
            x.copy_(flipped_and_shifted(context.denoiser, x, sigma * NOISE[min(index, 1)], index, profile))
            context.on_step(index + 1)
        return to_unit_range(x)


MIRROR, LOST, NOISE = False, [1, 1], [1, 1]


def _extended(y: Tensor, wiener: WienerFilter, tolerance: float) -> Tensor:
    """y over the FFT's whole period, with its most likely values where it was not measured (Reeves, 2005).

    The filter then gives the exact posterior mean. Mirroring or tapering y would ring far into the picture.
    """
    colours, size = colour_basis(y), wiener.variance.shape[2:]
    unmeasured = F.pad(torch.zeros_like(y[:1, :1]), (0, size[1] - y.shape[3], 0, size[0] - y.shape[2]), value=1)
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
    response = problem.operator.frequency_response(problem.tensors, down, across)
    assert response is not None

    def halved(*size: int) -> Tensor:
        return y.new_empty(()).expand(1, channels, size[0] // 2, size[1] // 2)

    power = power_like(context.prior.spectrum or natural_spectrum(channels), halved(height, width))
    variance = on_fft_grid((2 * noise.sigma) ** 2 * noise.power(halved(*measured)), *measured)
    response = response.expand(len(y), 1, -1, -1)
    return WienerFilter(response, factor, on_fft_grid(power, height, width), variance.clamp_min(ROUNDING_STD**2))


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
