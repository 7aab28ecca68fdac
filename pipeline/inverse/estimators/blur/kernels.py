"""The shapes of blur kernels, (rows, columns) with odd sides, which sum to 1."""

import math

import torch
import torch.nn.functional as F
from scipy.optimize import brentq
from torch import Tensor

_SUBPIXELS = 15
_EXACT_FROM = 3
"""From this width on, pixels are fine enough to give a kernel its nominal standard deviation."""


def soft_focus(width: float, disc: float) -> Tensor:
    """A disc blurred by a Gaussian. Of the variance width² along an axis, the share `disc` is the disc's."""
    radius, sigma = 2 * width * disc**0.5, max(width * (1 - disc) ** 0.5, 0.01)
    reach = math.ceil(radius - 0.5) + math.ceil(3.5 * sigma - 0.5)
    fine = (torch.arange((2 * reach + 1) * _SUBPIXELS) - (2 * reach + 1) * _SUBPIXELS // 2) / _SUBPIXELS
    covered = F.avg_pool2d((fine[:, None].hypot(fine) <= radius).float()[None], _SUBPIXELS)[0]
    places = torch.arange(2.0 * reach + 1)
    spread = ((places[:, None] - places).square() / (-2 * sigma**2)).exp()
    kernel = spread.float() @ covered @ spread.float()
    return kernel / kernel.sum()


def soft_focus_of(sigma: float, disc: float) -> Tensor:
    """The one whose pixels have this standard deviation. Where a kernel has few, that is not its `width`."""
    if sigma > _EXACT_FROM:
        return soft_focus(sigma, disc)
    width = brentq(lambda width: length(soft_focus(width, disc)) - sigma, sigma / 2, 2 * sigma, xtol=2e-3)
    return soft_focus(width, disc)


def moments(kernel: Tensor) -> tuple[Tensor, Tensor]:
    """The centre of mass (2,), from the middle pixel, and the covariance (2, 2) around it."""
    places = torch.cartesian_prod(*(torch.arange(side, device=kernel.device) - side // 2 for side in kernel.shape))
    weights = kernel.flatten() / kernel.sum()
    centre = weights @ places.to(kernel)
    offsets = places - centre
    return centre, offsets.T @ (offsets * weights[:, None])


def length(kernel: Tensor) -> float:
    """The standard deviation along the longest axis."""
    return float(torch.linalg.eigvalsh(moments(kernel.cpu())[1])[1].clamp_min(0).sqrt())


def resampled(kernel: Tensor, factor: float, side: int, centre: Tensor | None = None) -> Tensor:
    """A square kernel `factor` times larger, by linear interpolation, with the offset `centre` moved to its middle."""
    new, old = (torch.arange(each, device=kernel.device) - each // 2 for each in (side, len(kernel)))
    shifts = kernel.new_zeros(2) if centre is None else centre
    rows, columns = (1 - (new[:, None] / factor + shifts[:, None, None] - old).abs()).clamp_min(0).to(kernel)
    kernel = rows @ kernel @ columns.T
    return kernel / kernel.sum()


def centred(kernel: Tensor) -> Tensor:
    """The smallest square that holds the kernel with its centre of mass in the middle, so the picture does not move.

    The last fraction of a pixel is a shift of phase, since interpolating would blur the kernel. It leaves small
    negative values.
    """
    whole = moments(kernel)[0].round()
    places = (kernel > 0).nonzero() - len(kernel) // 2 - whole
    kernel = resampled(kernel, 1, 2 * int(places.abs().max()) + 5, whole)
    for _ in range(5):
        down, across = torch.fft.fftfreq(len(kernel)).to(kernel) * moments(kernel)[0][:, None]
        angles = 2 * math.pi * (down[:, None] + across)
        kernel = torch.fft.ifft2(torch.fft.fft2(kernel) * torch.complex(angles.cos(), angles.sin())).real
    return kernel


def span(kernel: Tensor) -> int:
    """How many pixels the kernel reaches along its longest axis, without the faintest ends."""
    centre, covariance = moments(kernel)
    places = (kernel > kernel.max() / 20).nonzero() - len(kernel) // 2 - centre
    along = places @ torch.linalg.eigh(covariance).eigenvectors[:, 1]
    return round(float(along.max() - along.min())) + 1
