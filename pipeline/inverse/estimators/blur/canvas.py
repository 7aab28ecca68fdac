"""Grey windows of a blurred picture on an FFT's period, with the few operations that the blur's estimators share."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fft import irfft2, rfft2

from pipeline.inverse.operators.blur import fast_length


class Canvas:
    """What lies beyond the windows (N, H, W) is unknown, and is filled in as it is predicted.

    This follows Almeida and Figueiredo, Deconvolving Images with Unknown Boundaries, 2013.
    """

    def __init__(self, windows: Tensor, margin: int) -> None:
        self.windows, (height, width) = windows, windows.shape[1:]
        self.size = rows, columns = fast_length(height + margin), fast_length(width + margin)
        self.laplacian = laplacian(self.size, windows.device)
        down = torch.linspace(0, 1, rows - height).to(windows)[:, None]
        tall = torch.cat([windows, windows[:, -1:].lerp(windows[:, :1], down)], dim=1)
        across = torch.linspace(0, 1, columns - width).to(windows)
        self.y = torch.cat([tall, tall[..., -1:].lerp(tall[..., :1], across)], dim=2)

    def inside(self, planes: Tensor) -> Tensor:
        return planes[..., : self.windows.shape[1], : self.windows.shape[2]]

    def extend(self, predicted: Tensor) -> None:
        """Take what lies beyond the windows from this spectrum."""
        self.y = irfft2(predicted, self.size)
        self.inside(self.y).copy_(self.windows)

    def settle(self, response: Tensor, steps: int) -> None:
        """Make what lies beyond look blurred by this kernel."""
        passed = power(response)
        kept = passed / (passed + 0.02 * self.laplacian)
        for _ in range(steps):
            self.extend(rfft2(self.y) * kept)

    def solve(self, target: Tensor, passed: Tensor, gradients: Tensor, weight: float) -> Tensor:
        """The spectrum of argmin ‖k * x − y‖² + weight ‖∇x − gradients‖², given K̄ Y and |K|²."""
        down, across = gradients
        pull = (down.roll(1, -2) - down).add_(across.roll(1, -1)).sub_(across)
        return target.add(rfft2(pull), alpha=weight).mul_(passed.add(self.laplacian, alpha=weight).reciprocal_())


def response_of(kernel: Tensor, size: tuple[int, int]) -> Tensor:
    """The real FFT of a kernel that is centred on its middle pixel."""
    rows, columns = kernel.shape
    return rfft2(F.pad(kernel, (0, size[1] - columns, 0, size[0] - rows)).roll((-(rows // 2), -(columns // 2)), (0, 1)))


def power(spectrum: Tensor) -> Tensor:
    return spectrum.real.square() + spectrum.imag.square()


def gradient(x: Tensor) -> Tensor:
    return torch.stack([x.roll(-1, -2), x.roll(-1, -1)]).sub_(x)


def laplacian(size: tuple[int, int], device: torch.device) -> Tensor:
    """The power of `gradient` at each frequency of a real FFT."""
    down, across = (
        each.to(device, torch.float32) for each in (torch.fft.fftfreq(size[0]), torch.fft.rfftfreq(size[1]))
    )
    return 4 - 2 * (2 * math.pi * down).cos()[:, None] - 2 * (2 * math.pi * across).cos()
