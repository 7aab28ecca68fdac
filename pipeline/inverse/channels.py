"""Grey images with a prior of colour ones, and the other way round."""

import functools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.diffusion.denoiser import Denoiser, mean_and_variance, per_row
from pipeline.diffusion.noise_profile import NoiseProfile, told
from pipeline.diffusion.randomness import RowNoise
from pipeline.errors import BadRow
from pipeline.inverse.problem import Problem
from pipeline.inverse.spectrum import Spectrum
from pipeline.networks.prior import PriorConfig

_PATTERN_SIDE = 251


def match_channels(
    denoiser: Denoiser, card: PriorConfig, problem: Problem
) -> tuple[Denoiser, Problem, Spectrum | None]:
    """Adapt the denoiser or the problem so that their channels match. Return both, and the spectrum."""
    (channels, *size), spectrum = problem.x_shape, card.data.spectrum
    if channels == card.channels:
        return denoiser, problem, spectrum
    # Many patches of a colour photograph are grey. A whole one never is.
    if (channels, card.channels) == (1, 3) and card.patches:
        return GreyAsColour(denoiser), problem, spectrum and (tuple(power / 3 for power in spectrum[0]),)
    if (channels, card.channels) == (1, 3):
        colour = _GreyOfColour(problem.y, problem.operator, problem.noise, problem.tensors, (3, *size))
        return denoiser, colour, spectrum
    if (channels, card.channels) == (3, 1):
        return _ChannelByChannel(denoiser), problem, spectrum
    for_complex = " For a complex image, give x_shape two channels." if (channels, card.channels) == (1, 2) else ""
    raise BadRow(
        f"the image has {channels} channels, but the prior has {card.channels}. "
        f"Use a prior trained on {channels} channels.{for_complex}"
    )


@dataclass(frozen=True)
class GreyAsColour:
    """Denoises grey images with a colour denoiser.

    A profile says that the colours are free of noise. Without one, noise is added to them, to make it isotropic.
    """

    colour: Denoiser

    def __call__(
        self, noisy: Tensor, sigma: Tensor, label: Tensor | None = None, profile: NoiseProfile | None = None
    ) -> Tensor:
        if profile is not None:
            spectrum, lost = (each if each is None else F.pad(3 * each, (0, 0, 0, 0, 0, 2)) for each in profile[:2])
            clipped = None if profile.clipped is None else profile.clipped.expand(-1, 3, -1, -1)
            colour = told(self.colour, profile._replace(spectrum=spectrum, lost=lost, clipped=clipped))
            return colour(noisy.expand(-1, 3, -1, -1), sigma, label).mean(dim=1, keepdim=True)
        down, across = (torch.arange(side, device=noisy.device) % _PATTERN_SIDE for side in noisy.shape[2:])
        pattern, sigma = _colour_noise(noisy.dtype, noisy.device)[:, down][:, :, across], math.sqrt(3) * sigma
        return self.colour(noisy.addcmul(per_row(sigma), pattern), sigma, label).mean(dim=1, keepdim=True)


@functools.lru_cache(maxsize=4)
@torch.inference_mode(False)
def _colour_noise(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Its channels add up to 0."""
    noise = RowNoise(0, [0], "colour")(torch.empty(1, 3, _PATTERN_SIDE, _PATTERN_SIDE))[0]
    return (noise - noise.mean(dim=0)).to(device, dtype)


class _GreyOfColour(Problem):
    """A grey unknown, as the mean of a colour image's channels."""

    def predict(self, x: Tensor) -> Tensor:
        return super().predict(x.mean(dim=1, keepdim=True))

    def plain_reconstruction(self) -> Tensor:
        grey = self.operator.plain_reconstruction(self.seen(self.y), (1, *self.x_shape[1:]), self.tensors)
        return grey.expand(-1, *self.x_shape)

    @functools.cached_property
    def transfer(self) -> Tensor | None:
        return self.operator.transfer(self.tensors, self.blank()[:, :1])


@dataclass(frozen=True)
class _ChannelByChannel:
    """Denoises each channel of a colour image with a grey denoiser."""

    grey: Denoiser

    def with_variance(self, noisy: Tensor, sigma: Tensor, label: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        planes, levels = noisy.flatten(0, 1)[:, None], sigma[:, None].expand(noisy.shape[:2]).flatten()
        mean, mix = mean_and_variance(self.grey, planes, levels)
        return mean.reshape(noisy.shape), None if mix is None else mix.reshape(noisy.shape)

    def __call__(self, noisy: Tensor, sigma: Tensor, label: Tensor | None = None) -> Tensor:
        return self.with_variance(noisy, sigma, label)[0]
