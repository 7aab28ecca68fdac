"""Operators for `degrade` that make up a kernel or a mask for each row, and are stored as `blur` or `mask`."""

import math
from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from pipeline.inverse.operators.base import Operator, Shape, Tensors
from pipeline.inverse.operators.blur import BOUNDARY, LARGEST_KERNEL, Blur, Boundary
from pipeline.inverse.operators.mask import Mask

if TYPE_CHECKING:
    from numpy.random import Generator


class _Drawn(Operator):
    """Once its one column is drawn, it acts as the operator that is stored."""

    @abstractmethod
    def _make(self, height: int, width: int, generator: "Generator") -> Tensor: ...

    @abstractmethod
    def stored(self) -> Operator: ...

    def draw(self, x_shape: Shape, given: Tensors, generator: "Generator") -> dict[str, Tensor]:
        (column,) = self.columns
        return dict(given) if column in given else {**given, column: self._make(x_shape[-2], x_shape[-1], generator)}

    def __call__(self, x: Tensor, tensors: Tensors) -> Tensor:
        return self.stored()(x, tensors)

    def observed(self, y: Tensor, tensors: Tensors) -> Tensor | None:
        return self.stored().observed(y, tensors)

    def check(self, tensors: Tensors) -> None:
        self.stored().check(tensors)

    def linear(self) -> bool:
        return True

    def copies_pixels(self) -> bool:
        return self.stored().copies_pixels()

    def reach(self, tensors: Tensors) -> int | None:
        return self.stored().reach(tensors)

    def frequency_response(self, tensors: Tensors, down: Tensor, across: Tensor) -> Tensor | None:
        return self.stored().frequency_response(tensors, down, across)

    def transfer(self, tensors: Tensors, like: Tensor) -> Tensor | None:
        return self.stored().transfer(tensors, like)


class MotionBlur(_Drawn):
    """Camera shake: a random path, centred on its mean, that reaches the kernel's edge."""

    kind: Literal["motion_blur"] = "motion_blur"
    size: int = Field(15, ge=3, le=LARGEST_KERNEL, description="The kernel's side, in pixels.")
    intensity: float = Field(0.5, ge=0, le=1, description="How erratic the shake is: 0 is a straight, even streak.")
    boundary: Boundary = Field("reflect", description=BOUNDARY)

    columns: ClassVar[tuple[str, ...]] = ("kernel",)

    def stored(self) -> Operator:
        return Blur(boundary=self.boundary)

    def _make(self, height: int, width: int, generator: "Generator") -> Tensor:
        steps = 16 * self.size
        turn, pace = torch.from_numpy(generator.standard_normal((2, steps))).cumsum(1) * self.intensity / steps**0.5
        heading = generator.uniform(0, 2 * math.pi) + 2 * math.pi * turn
        path = (torch.stack([heading.sin(), heading.cos()]) * pace.exp()).cumsum(1)
        path -= path.mean(1, keepdim=True)
        path = path * ((self.size - 1) // 2) / path.abs().max() + self.size // 2
        # Each instant's light is shared between the four pixels around it.
        rows, columns = (1 - (path.float()[..., None] - torch.arange(self.size)).abs()).clamp_min(0)
        kernel = rows.T @ columns
        return kernel / kernel.sum()


class BoxMask(_Drawn):
    """A rectangular hole at a random place."""

    kind: Literal["box_mask"] = "box_mask"
    side: float = Field(0.5, gt=0, lt=1, description="The hole's height and width, as a fraction of the image's.")

    columns: ClassVar[tuple[str, ...]] = ("mask",)
    pixelwise: ClassVar[bool] = True
    mixes_channels: ClassVar[bool] = False

    def stored(self) -> Operator:
        return Mask()

    def _make(self, height: int, width: int, generator: "Generator") -> Tensor:
        rows, columns = (max(min(round(self.side * whole), whole - 1), 1) for whole in (height, width))
        top, left = generator.integers([height - rows + 1, width - columns + 1])
        mask = torch.ones(height, width)
        if height * width > 1:
            mask[top : top + rows, left : left + columns] = 0
        return mask


class RandomMask(_Drawn):
    """Pixels missing at random, the same ones in every channel."""

    kind: Literal["random_mask"] = "random_mask"
    missing: float = Field(0.7, ge=0, lt=1, description="The fraction of pixels that are not observed.")

    columns: ClassVar[tuple[str, ...]] = ("mask",)
    pixelwise: ClassVar[bool] = True
    mixes_channels: ClassVar[bool] = False

    def stored(self) -> Operator:
        return Mask()

    def _make(self, height: int, width: int, generator: "Generator") -> Tensor:
        pixels = height * width
        lost = min(round(self.missing * pixels), pixels - 1)
        return torch.from_numpy(generator.permutation(pixels) >= lost).reshape(height, width).float()
