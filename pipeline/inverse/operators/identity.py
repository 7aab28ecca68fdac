"""The operator for a picture whose only damage is noise."""

from typing import ClassVar, Literal

from torch import Tensor

from pipeline.inverse.operators.base import Operator, Tensors


class Identity(Operator):
    """Denoising."""

    kind: Literal["identity"] = "identity"

    pixelwise: ClassVar[bool] = True
    mixes_channels: ClassVar[bool] = False

    def __call__(self, x: Tensor, tensors: Tensors) -> Tensor:
        return x

    def linear(self) -> bool:
        return True

    def reach(self, tensors: Tensors) -> int:
        return 0

    def copies_pixels(self) -> bool:
        return True

    def transfer(self, tensors: Tensors, like: Tensor) -> Tensor:
        return like.new_ones(1, 1, 1, 1)
