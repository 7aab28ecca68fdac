"""Super-resolution: the measurement is a smaller copy of the image."""

import functools
import math
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from pipeline.inverse.operators.base import Operator, Shape, Tensors, image_shape
from pipeline.inverse.operators.blur import kernel_response

_PIXELS_A_MATRIX = 512


class Downsample(Operator):
    """Shrink each side by a whole factor, rounding up, as Pillow's `resize` (bicubic) and `reduce` (area) do."""

    kind: Literal["downsample"] = "downsample"
    factor: int = Field(2, ge=2, le=64, description="How many times smaller each side becomes.")
    filter: Literal["bicubic", "area"] = Field(
        "bicubic", description="bicubic is antialiased, and area takes the mean of each block."
    )

    def __call__(self, x: Tensor, tensors: Tensors) -> Tensor:
        if self.filter == "area":
            return functional.avg_pool2d(x, self.factor, ceil_mode=True)
        height, width = (-(-side // self.factor) for side in x.shape[2:])
        if not x.is_cpu:
            # CUDA's own kernel runs out of shared memory from a factor of 48, and its gradient is not deterministic.
            return _shrunk_rows(_shrunk_rows(x, width).mT, height).mT
        if width == 1:
            # On the CPU, torch 2.13 gives wrong values when it shrinks the height of a result one pixel wide.
            return _bicubic(_bicubic(x, x.shape[2], 1).mT, 1, height).mT
        return _bicubic(x, height, width)

    def linear(self) -> bool:
        return True

    def transfer(self, tensors: Tensors, like: Tensor) -> Tensor:
        return like.new_ones(1, 1, 1, 1)

    def reach(self, tensors: Tensors) -> int:
        return math.ceil(2.5 * self.factor) if self.filter == "bicubic" else self.factor

    def frequency_response(self, tensors: Tensors, down: Tensor, across: Tensor) -> Tensor:
        # A measured pixel lies at the centre of its block, and is counted at the block's first pixel.
        reach = self.reach(tensors)
        offsets = torch.arange(reach, -reach - 1, -1, dtype=down.dtype, device=down.device)
        distance = (offsets - (self.factor - 1) / 2).abs() / self.factor
        taps = _cubic(distance) if self.filter == "bicubic" else (distance < 0.5).to(down)
        return kernel_response(taps.outer(taps) / taps.sum() ** 2, down, across)[None, None]

    def unknown_shape(self, y_shape: Shape) -> Shape:
        channels, height, width = image_shape(y_shape)
        return channels, height * self.factor, width * self.factor


def _bicubic(x: Tensor, height: int, width: int) -> Tensor:
    return functional.interpolate(x, (height, width), mode="bicubic", antialias=True)


def _cubic(distance: Tensor) -> Tensor:
    """Keys' cubic convolution kernel, with a = -1/2."""
    t = distance.clamp_max(2)
    return torch.where(t < 1, (1.5 * t - 2.5) * t**2 + 1, ((2.5 - 0.5 * t) * t - 4) * t + 2)


def _shrunk_rows(x: Tensor, width: int) -> Tensor:
    """The same filter along the last axis, as matrix products."""
    blocks = _filter_blocks(x.shape[-1], width, x.dtype, x.device)
    return torch.cat([x[..., columns].flatten(0, -2) @ block for columns, block in blocks], 1).unflatten(
        0, x.shape[:-1]
    )


@functools.lru_cache(maxsize=8)
@torch.inference_mode(False)
def _filter_blocks(before: int, after: int, dtype: torch.dtype, device: torch.device) -> list[tuple[slice, Tensor]]:
    """The band of the filter's matrix, cut into dense blocks, each with the input pixels that it reads."""
    scale, blocks = before / after, []
    for first in range(0, after, _PIXELS_A_MATRIX):
        last = min(after, first + _PIXELS_A_MATRIX)
        start, stop = max(0, math.floor((first - 2) * scale)), min(before, math.ceil((last + 2) * scale))
        inputs, outputs = (torch.arange(*span, dtype=torch.float64) + 0.5 for span in ((start, stop), (first, last)))
        weights = _cubic((inputs[:, None] / scale - outputs).abs())
        blocks.append((slice(start, stop), (weights / weights.sum(dim=0)).to(device, dtype)))
    return blocks
