"""Operators that leave one channel of three."""

from typing import Annotated, ClassVar, Literal

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from pipeline.errors import BadRow
from pipeline.inverse.operators.base import Operator, Shape, Tensors, image_shape


def luma(x: Tensor) -> Tensor:
    """ITU-R BT.601, as JPEG and Pillow's mode L have it."""
    red, green, blue = x.split(1, 1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


class _OneOfThree(Operator):
    def linear(self) -> bool:
        return True

    def unknown_shape(self, y_shape: Shape) -> Shape:
        channels, height, width = image_shape(y_shape)
        if channels != 1:
            raise BadRow(f"y_shape is {list(y_shape)}, but {self.kind} makes one channel: {[1, height, width]}.")
        return 3, height, width

    def _rgb(self, x: Tensor) -> Tensor:
        if x.shape[1] != 3:
            raise BadRow(f"{self.kind} needs an RGB image, {[3, *x.shape[2:]]}, but its input is {list(x.shape[1:])}.")
        return x


class Greyscale(_OneOfThree):
    """Colourisation."""

    kind: Literal["greyscale"] = "greyscale"

    pixelwise: ClassVar[bool] = True

    def __call__(self, x: Tensor, tensors: Tensors) -> Tensor:
        return luma(self._rgb(x))

    def reach(self, tensors: Tensors) -> int:
        return 0


Operator.kinds["grayscale"] = Greyscale


class Bayer(_OneOfThree):
    """Demosaicking: each pixel measures one colour."""

    kind: Literal["bayer"] = "bayer"
    pattern: Annotated[Literal["rggb", "bggr", "grbg", "gbrg"], BeforeValidator(lambda name: str(name).lower())] = (
        Field("rggb", description="The colours of the top left 2 × 2 pixels, row by row.")
    )

    pixelwise: ClassVar[bool] = True

    def __call__(self, x: Tensor, tensors: Tensors) -> Tensor:
        top, left = divmod(self.pattern.index("r"), 2)
        rows, columns = (torch.arange(side, device=x.device) for side in x.shape[2:])
        # Green is one step from red, and blue is one step each way.
        channel = (rows[:, None] + top) % 2 + (columns + left) % 2
        return self._rgb(x).gather(1, channel.expand(len(x), 1, -1, -1))

    def reach(self, tensors: Tensors) -> int:
        return 0
