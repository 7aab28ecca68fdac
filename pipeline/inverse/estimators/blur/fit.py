"""Whether a kernel can have blurred a picture.

One that is too wide explains the sharpest edges only by ringing. An image of little total variation cannot ring, so
it then misses the picture at those edges by far more than the noise.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fft import irfft2, rfft2

from pipeline.inverse.estimators.blur.canvas import Canvas, gradient, power, response_of

_LEAST_NOISE = 1 / 255
_PRICE, _THRESHOLD, _STEPS = 14, 0.04, 10
"""Total variation's weight over the noise's variance, and ADMM's threshold on gradients and its number of steps."""
_CELL, _BORDER, _WORST = 16, 8, 0.03
"""The misfit is measured in cells of this side, away from the border, and this share of them counts."""


def misfit(windows: Tensor, kernel: Tensor, noise: float) -> float:
    """The error in the worst cells of grey windows (N, H, W), over the noise. The right kernel gives about 1."""
    noise, canvas = max(noise, _LEAST_NOISE), Canvas(windows, len(kernel) + 6)
    response = response_of(kernel.to(windows), canvas.size)
    canvas.settle(response, 4)
    blurred = irfft2(rfft2(_deconvolved(canvas, response, noise).clamp(0, 1)) * response, canvas.size)
    # Within the kernel's length of an edge, the error is partly that of the guess at what lies beyond.
    border = min(max(_BORDER, len(kernel)), min(windows.shape[1:]) // 4)
    squares = F.pad((canvas.inside(blurred) - windows).square(), (-border,) * 4)
    cells = F.avg_pool2d(squares, _CELL).flatten().sqrt()
    worst = cells.topk(min(len(cells), 2 + int(_WORST * len(cells)))).values.mean()
    # A typical cell's error is noise too, where that was understated.
    return float(worst / cells.median().clamp_min(noise))


def _deconvolved(canvas: Canvas, response: Tensor, noise: float) -> Tensor:
    passed, x = power(response), canvas.y
    edges = dual = canvas.y.new_zeros(2, *canvas.y.shape)
    for _ in range(_STEPS):
        target = response.conj() * rfft2(canvas.y)
        spectrum = canvas.solve(target, passed, edges - dual, _PRICE * noise**2 / _THRESHOLD)
        canvas.extend(spectrum * response)
        x = irfft2(spectrum, canvas.size)
        free = gradient(x) + dual
        edges = free * (1 - _THRESHOLD / torch.hypot(free[0], free[1]).clamp_min(_THRESHOLD))
        dual = free - edges
    return x
