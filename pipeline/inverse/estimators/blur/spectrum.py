"""What the power spectrum of a blurred picture says: its noise, a disc's zeros, and whether a kernel is too wide."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.inverse.estimators.blur.canvas import power, response_of
from pipeline.inverse.estimators.blur.kernels import length, soft_focus

_CELLS, _QUIETEST = (12, 6), 0.15
"""The power is averaged in so many cells of frequencies, and this quantile of them is the noise."""
_RINGS, _SECTORS, _LOWEST = 64, 4, 3
"""Rings up to half a cycle a pixel, their parts, and the first ring that says more of the blur than of the scene."""
_CANDIDATES = (
    *((1.05**step, 0.0) for step in range(-6, 1)),
    *((1.04**step, disc) for step in range(-7, 4) for disc in (0.5, 0.8)),
    *((1.02**step, 1.0) for step in range(-16, 7)),
)
"""For soft focus: a factor on the width that was read, and the share of a disc. A disc's zeros need fine steps."""
_WIDTH_ERROR, _UNEVEN = 0.07, 0.12
"""Standard deviations of logarithms: of the width that was read, and of a scene's rings about a smooth curve."""
_PASSED, _STOPPED = 0.7, 0.1
"""Between these shares of the power, a kernel weakens the scene. Below them, undoing it amplifies any error."""


class Spectrum:
    """Of grey windows (N, H, W). It is small, and kept on the CPU."""

    def __init__(self, windows: Tensor) -> None:
        self.windows = windows
        self.size = rows, columns = windows.shape[1], windows.shape[2]
        down, across = (torch.hann_window(side, device=windows.device) for side in self.size)
        taper = down.outer(across).sqrt()
        centred = windows - windows.mean(dim=(1, 2), keepdim=True)
        self.power = power(torch.fft.rfft2(centred * (taper / taper.norm()))).mean(dim=0).cpu()
        down, across = torch.meshgrid(torch.fft.fftfreq(rows), torch.fft.rfftfreq(columns), indexing="ij")
        rings = (2 * _RINGS * down.hypot(across)).long().clamp_max(_RINGS)
        sectors = (down.atan2(across) * _SECTORS / math.pi).round().long() % _SECTORS
        self._cells = (rings * _SECTORS + sectors).flatten()
        self._counts = self._sums(torch.ones_like(self.power))
        self._samples = self._counts * len(windows) / 2
        self._frequencies = (torch.arange(_LOWEST, _RINGS) + 0.5) / (2 * _RINGS)

    def floor(self) -> float:
        """The standard deviation of white noise, from the frequencies at which the blur has removed the scene."""
        return float(F.adaptive_avg_pool2d(self.power[None], _CELLS).quantile(_QUIETEST).sqrt())

    def likely_foci(self, width: float, disc: float) -> list[tuple[float, float]]:
        """Widths and shares of a disc near those that were read, the likeliest first.

        A scene's spectrum is taken to be any smooth curve, so only a disc's zeros can overrule the reading.
        """
        noise, kernels = self.floor(), [soft_focus(factor * width, share) for factor, share in _CANDIDATES]
        candidates = [(length(kernel), share) for kernel, (_, share) in zip(kernels, _CANDIDATES, strict=True)]
        passed = torch.stack([self._sums(self._passed(kernel)).sum(dim=1) for kernel in kernels])
        counts = self._counts.sum(dim=1).clamp_min(1)
        passed, seen = passed / counts + 1e-5, self._sums(self.power).sum(dim=1) / counts + 1e-12
        weights = 1 / (1 / self._samples.sum(dim=1) + _UNEVEN**2)
        terms = torch.linalg.vander(self._frequencies.log() + 2, N=4)
        scene = ((seen - noise**2).clamp_min(noise**2 / 10 + 1e-12) / passed).log()
        signal = (1 - noise**2 / seen).clamp_min(0.05).expand_as(scene)
        # Gauss-Newton steps, for the curve under each candidate.
        for _ in range(5):
            weighted = terms.T * (weights * signal**2)[:, None]
            curve = torch.linalg.solve(weighted @ terms + 1e-3 * torch.eye(4), weighted @ scene[..., None])
            scene = (terms @ curve)[..., 0].clamp(-40, 10)
            expected = passed * scene.exp() + noise**2
            errors, signal = (seen / expected).log(), (1 - noise**2 / expected).clamp_min(0.05)
            scene = scene + errors / signal
        widths, discs = torch.tensor(candidates).T
        surprise = ((widths / width).log() / _WIDTH_ERROR).square() + ((discs - disc) / 0.4).square()
        return [candidates[index] for index in (errors.square() @ weights + surprise).argsort()]

    def overshoot(self, kernel: Tensor, noise: float) -> float:
        """How much more fine detail than coarse this kernel's inverse would give, at the worst frequency.

        A photograph's power falls at least as the square of the frequency, so the right kernel gives 1 or less.
        """
        seen, passed = (self._sums(each) / self._counts.clamp_min(1) for each in (self.power, self._passed(kernel)))
        squares = self._frequencies[:, None].square()
        # In a small window, some cells hold no frequency.
        stopped = ((passed < _STOPPED) & (self._counts > 0)).cummax(dim=0).values
        weakened = ~stopped & (passed < _PASSED) & (self._counts > 0)
        if not weakened.any():
            return 0.0
        coarse = (seen * squares / passed.clamp_min(1e-5)).where(weakened, 0).sum(dim=0) / weakened.sum(
            dim=0
        ).clamp_min(1)
        beyond_noise = seen - noise**2 * (1.2 + 4 / self._samples.sqrt())
        fine = (beyond_noise * squares / (passed + 1e-5)).where(stopped & (self._counts > 0), 0)
        return float((fine / (coarse + coarse.mean() + 1e-12) * 2).max())

    def _passed(self, kernel: Tensor) -> Tensor:
        return power(response_of(kernel, self.size))

    def _sums(self, values: Tensor) -> Tensor:
        """(rings, sectors)."""
        sums = torch.bincount(self._cells, values.flatten(), (_RINGS + 1) * _SECTORS)
        return sums.view(-1, _SECTORS)[_LOWEST:_RINGS]
