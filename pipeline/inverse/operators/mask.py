"""Inpainting: some pixels are not measured."""

from typing import ClassVar, Literal

import torch
from torch import Tensor

from pipeline.errors import BadRow
from pipeline.inverse.operators.base import Operator, Tensors, plane


class Mask(Operator):
    """The row's mask, true where a pixel is observed."""

    kind: Literal["mask"] = "mask"

    columns: ClassVar[tuple[str, ...]] = ("mask",)
    pixelwise: ClassVar[bool] = True
    mixes_channels: ClassVar[bool] = False

    def __call__(self, x: Tensor, tensors: Tensors) -> Tensor:
        return x * self.observed(x, tensors)

    def observed(self, y: Tensor, tensors: Tensors) -> Tensor:
        mask = plane(tensors, "mask")
        if mask.shape[2:] != y.shape[2:]:
            raise BadRow(
                f"mask_shape is {list(mask.shape[2:])}, but the image that it masks has height and width "
                f"{list(y.shape[2:])}. They must be equal."
            )
        return mask.to(y)

    def check(self, tensors: Tensors) -> None:
        mask = tensors["mask"]
        if mask.dtype != torch.bool and ((mask != 0) & (mask != 1)).any():
            raise BadRow("mask holds values other than true and false, or 1 and 0. Store booleans; true is observed.")
        if not mask.any():
            raise BadRow("mask is false everywhere, so nothing is measured. True marks the pixels that are observed.")

    def linear(self) -> bool:
        return True

    def reach(self, tensors: Tensors) -> int:
        return 0

    def copies_pixels(self) -> bool:
        return True

    def transfer(self, tensors: Tensors, like: Tensor) -> Tensor:
        return like.new_ones(1, 1, 1, 1)
