"""Clipped highlights."""

from typing import ClassVar, Literal

from pydantic import Field
from torch import Tensor

from pipeline.inverse.operators.base import Operator, Tensors


class Saturation(Operator):
    """Overexposure: min(gain × x, 1)."""

    kind: Literal["saturation"] = "saturation"
    gain: float = Field(2, ge=1, le=1000, description="The exposure's factor. Intensities above 1 / gain are clipped.")

    pixelwise: ClassVar[bool] = True
    mixes_channels: ClassVar[bool] = False

    def __call__(self, x: Tensor, tensors: Tensors) -> Tensor:
        return (self.gain * x).clamp_max(1)

    def reach(self, tensors: Tensors) -> int:
        return 0

    def linear(self) -> bool:
        return False
