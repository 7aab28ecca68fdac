"""A change of units."""

from typing import ClassVar, Literal

from pydantic import Field
from torch import Tensor

from pipeline.inverse.operators.base import Operator, Tensors


class Rescale(Operator):
    """slope × x + intercept. First in a chain, it gives the rest other units, such as attenuation for Hounsfield's."""

    kind: Literal["rescale"] = "rescale"
    slope: float = Field(1, ge=1e-12, le=1e12, description="What each value is multiplied by.")
    intercept: float = Field(0, ge=-1e12, le=1e12, description="What is then added. With 1000, air in CT becomes 0.")

    pixelwise: ClassVar[bool] = True
    mixes_channels: ClassVar[bool] = False

    def __call__(self, x: Tensor, tensors: Tensors) -> Tensor:
        return self.slope * x + self.intercept

    def reach(self, tensors: Tensors) -> int:
        return 0

    def linear(self) -> bool:
        return self.intercept == 0
