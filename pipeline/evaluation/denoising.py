"""A prior's error in denoising held-out images, which `evaluate`, `retrain` and validation all use."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pipeline.data.images.transforms import fit, with_channels
from pipeline.data.images.values import read_values
from pipeline.diffusion.denoiser import level, to_model_range, to_unit_range
from pipeline.diffusion.randomness import RowNoise
from pipeline.networks.prior import Prior, PriorConfig

NOISE_LEVELS = (0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
"""On [0, 1]."""


def as_trained(content: bytes, card: PriorConfig) -> np.ndarray:
    """The centre, at the size and scale of the prior's training images, with its range as [0, 1]."""
    image = with_channels(read_values(content, card.units).on_unit(card.units), card.channels)
    if not (card.patches and image.shape[1] >= card.size[0] and image.shape[2] >= card.size[1]):
        image = fit(image, card.size)
    top, left = ((have - want) // 2 for have, want in zip(image.shape[1:], card.size, strict=True))
    return image[:, top : top + card.size[0], left : left + card.size[1]]


@torch.no_grad()
def denoising_errors(prior: Prior, images: Tensor, keys: Sequence[str], seed: int) -> Tensor:
    """(images, noise levels): the mean squared error on [0, 1]."""
    noise, errors = RowNoise(seed, keys, "denoising_error"), []
    for sigma in NOISE_LEVELS:
        denoised = to_unit_range(prior(to_model_range(images + sigma * noise(images)), level(images, 2 * sigma)))
        errors.append((denoised - images).square().mean(dim=(1, 2, 3)))
    return torch.stack(errors, dim=1)
