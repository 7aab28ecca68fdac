"""The members of a self-ensemble: the same denoising, with the image flipped, transposed and shifted."""

import torch.nn.functional as F
from torch import Tensor

from pipeline.diffusion.denoiser import Denoiser
from pipeline.diffusion.noise_profile import NoiseProfile, told


def flipped_and_shifted(
    denoiser: Denoiser, noisy: Tensor, sigma: Tensor, index: int, profile: NoiseProfile | None = None
) -> Tensor:
    """The member with this index. The first is plain denoising."""
    flips, shift = [axis for axis, bit in ((2, 2), (3, 4)) if index & bit], index % min(4, *noisy.shape[2:])

    def moved(planes: Tensor) -> Tensor:
        planes = planes.flip(flips) if flips else planes
        return F.pad(planes, (shift, 0, shift, 0), "reflect") if shift else planes

    noisy, profile = moved(noisy), profile and profile.by_place(moved)
    if index % 2:
        noisy, profile = noisy.mT, profile and profile.each(lambda part: part.mT)
    mean = told(denoiser, profile)(noisy, sigma)[..., shift:, shift:]
    mean = mean.mT if index % 2 else mean
    return mean.flip(flips) if flips else mean
