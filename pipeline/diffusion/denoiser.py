"""The one contract between models and everything that uses them. Images here are on [-1, 1]."""

from typing import Protocol, runtime_checkable

from torch import Tensor


class Denoiser(Protocol):
    def __call__(self, noisy: Tensor, sigma: Tensor, label: Tensor | None = None) -> Tensor:
        """E[x0 | x0 + sigma * eps = noisy], for images (B, C, H, W), levels (B,) and class indices (B,)."""


@runtime_checkable
class VarianceDenoiser(Denoiser, Protocol):
    def with_variance(self, noisy: Tensor, sigma: Tensor, label: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """The same mean and, if the model learned it, each pixel's mix of the small (0) and large (1) log variance."""


def mean_and_variance(
    denoiser: Denoiser, noisy: Tensor, sigma: Tensor, label: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """`with_variance` for any denoiser, from one pass."""
    if isinstance(denoiser, VarianceDenoiser):
        return denoiser.with_variance(noisy, sigma, label)
    return denoiser(noisy, sigma, label), None


def per_row(values: Tensor) -> Tensor:
    """(B,) as (B, 1, 1, 1)."""
    return values.reshape(-1, 1, 1, 1)


def level(x: Tensor, sigma: float) -> Tensor:
    """One noise level for each row of x, made on its device."""
    return x.new_full((len(x),), sigma)


def score(denoiser: Denoiser, noisy: Tensor, sigma: Tensor) -> Tensor:
    """Tweedie's formula, solved for the score."""
    return (denoiser(noisy, sigma) - noisy) / per_row(sigma) ** 2


def to_model_range(image: Tensor) -> Tensor:
    """[0, 1], as users and operators see intensities, to the networks' [-1, 1]."""
    return image * 2 - 1


def to_unit_range(x: Tensor) -> Tensor:
    """Map the networks' [-1, 1] to [0, 1], as users and operators see intensities."""
    return (x + 1) / 2
