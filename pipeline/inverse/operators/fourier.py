"""Phase retrieval: the measurement has the modulus of each frequency, and not its phase."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from pipeline.inverse.operators.base import Operator, Shape, Tensors, check_padded, image_shape


class FourierMagnitude(Operator):
    """Phase retrieval: the modulus of each channel's orthonormal FFT, with frequency zero at the centre."""

    kind: Literal["fourier_magnitude"] = "fourier_magnitude"
    oversampling: float = Field(2, ge=1, le=4, description="How many times longer zero padding makes each side.")

    def __call__(self, x: Tensor, tensors: Tensors) -> Tensor:
        size = [round(side * self.oversampling) for side in x.shape[2:]]
        check_padded(self.kind, (x.shape[1], *size))
        # The gradient of a complex abs is zero at zero, where that of sqrt(re² + im²) is NaN.
        return torch.fft.fftshift(torch.fft.fft2(x, size, norm="ortho").abs(), (2, 3))

    def linear(self) -> bool:
        return False

    def is_modulus(self) -> bool:
        return True

    def unknown_shape(self, y_shape: Shape) -> Shape:
        channels, *sides = image_shape(y_shape)
        return channels, *(max(round(side / self.oversampling), 1) for side in sides)

    def runs(self) -> int:
        return 4
