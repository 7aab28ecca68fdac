"""Convolution with a Gaussian or with the row's own point-spread function."""

from functools import reduce
from operator import not_
from typing import ClassVar, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn import functional

from pipeline.errors import BadRow
from pipeline.inverse.operators.base import Operator, Tensors, check_padded, plane
from pipeline.inverse.operators.chain import Chain
from pipeline.inverse.operators.mask import Mask

LARGEST_KERNEL = 1025

Boundary = Literal["reflect", "circular"]
BOUNDARY = "What lies past the edge: reflect mirrors about the edge pixel (c b | a b c), and circular wraps round."


class Blur(Operator):
    """True convolution, with the kernel's centre at index size // 2, as in scipy.ndimage.convolve."""

    kind: Literal["blur"] = "blur"
    sigma: float | None = Field(
        None, ge=0.01, le=128, description="A Gaussian's standard deviation, in pixels. Without it, the row's kernel."
    )
    size: int | None = Field(
        None, ge=1, le=LARGEST_KERNEL, description="The Gaussian kernel's side, odd. By default, 4 sigma each way."
    )
    boundary: Boundary = Field("reflect", description=BOUNDARY)
    open_edges: bool = Field(
        False,
        exclude_if=not_,
        description="The scene goes on past the edges, as a photograph's does, so boundary need not fit y near them.",
    )

    columns: ClassVar[tuple[str, ...]] = ("kernel",)

    @model_validator(mode="after")
    def _size_fits_a_gaussian(self) -> Self:
        if self.size is not None and self.sigma is None:
            raise ValueError(f"size is {self.size}, but there is no sigma. Add sigma, or drop size to use the kernel")
        if self.size is not None and self.size % 2 == 0:
            raise ValueError(
                f"size is {self.size}, which has no centre pixel. Use an odd size, such as {self.size + 1}"
            )
        return self

    def __call__(self, x: Tensor, tensors: Tensors) -> Tensor:
        return _convolve(x, self._kernel(tensors, x), self.boundary)

    def _kernel(self, tensors: Tensors, like: Tensor) -> Tensor:
        if self.sigma is not None:
            return _gaussian(self.sigma, self.size, like)
        kernel = plane(tensors, "kernel")
        if max(kernel.shape[2:]) > LARGEST_KERNEL:
            raise BadRow(f"kernel_shape is {list(kernel.shape[2:])}. Crop it to at most {LARGEST_KERNEL} a side.")
        return kernel.to(like)

    def observed(self, y: Tensor, tensors: Tensors) -> Tensor | None:
        """With open edges, the pixels that the image alone explains. A deconvolution uses the others too."""
        if not self.open_edges:
            return None
        (height, width), (rows, columns) = y.shape[2:], self._kernel(tensors, y).shape[2:]
        down, across = min(rows // 2, (height - 1) // 2), min(columns // 2, (width - 1) // 2)
        return functional.pad(y.new_ones(1, 1, height - 2 * down, width - 2 * across), (across, across, down, down))

    def needs(self) -> tuple[str, ...]:
        return self.columns if self.sigma is None else ()

    def check(self, tensors: Tensors) -> None:
        if self.sigma is not None:
            return
        if not tensors["kernel"].isfinite().all():
            raise BadRow("kernel holds NaN or infinity. Every value must be finite.")
        if not tensors["kernel"].any():
            raise BadRow("kernel is all zero, so nothing is measured. Supply the point-spread function.")

    def linear(self) -> bool:
        return True

    def reach(self, tensors: Tensors) -> int | None:
        if self.boundary == "circular":
            return None
        return max(plane(tensors, "kernel").shape[2:]) // 2 if self.sigma is None else _radius(self.sigma, self.size)

    def frequency_response(self, tensors: Tensors, down: Tensor, across: Tensor) -> Tensor | None:
        return None if self.boundary == "circular" else kernel_response(self._kernel(tensors, down), down, across)

    def transfer(self, tensors: Tensors, like: Tensor) -> Tensor:
        """(B or 1, 1, H, W): it is exact away from the edges."""
        kernel, (height, width) = self._kernel(tensors, like), like.shape[2:]

        def waves(side: int, taps: int) -> tuple[Tensor, Tensor]:
            frequencies, offsets = (torch.arange(each, dtype=like.dtype, device=like.device) for each in (side, taps))
            angles = frequencies.outer(offsets) * (torch.pi / side)
            return angles.cos(), angles.sin()

        # A basis image is two slanted waves. The mean of their powers has no cross terms.
        across = waves(width, kernel.shape[3])
        parts = ((down @ kernel @ each.T).square_() for down in waves(height, kernel.shape[2]) for each in across)
        return reduce(Tensor.add_, parts)


def before_mask(operator: Operator) -> Operator:
    """The blur, if the operator is a blur and then holes. Otherwise the operator itself."""
    match operator:
        case Chain(operators=(Blur() as blur, mask)) if type(mask) is Mask:
            return blur
    return operator


def kernel_response(kernel: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """The Fourier transform of kernels (…, rows, columns) that are centred at index size // 2."""

    def waves(frequencies: Tensor, taps: int) -> Tensor:
        offsets = torch.arange(taps, dtype=frequencies.dtype, device=frequencies.device) - taps // 2
        angles = frequencies.outer(offsets) * (-2 * torch.pi)
        return torch.complex(angles.cos(), angles.sin())

    rows, columns = waves(down, kernel.shape[-2]), waves(across, kernel.shape[-1])
    return rows @ kernel.to(rows.dtype) @ columns.T


def _radius(sigma: float, size: int | None) -> int:
    """The default is that of scipy.ndimage.gaussian_filter."""
    return int(4 * sigma + 0.5) if size is None else size // 2


def _gaussian(sigma: float, size: int | None, like: Tensor) -> Tensor:
    radius = _radius(sigma, size)
    offsets = torch.arange(-radius, radius + 1, dtype=like.dtype, device=like.device)
    profile = (offsets.square() / (-2 * sigma**2)).softmax(0)
    return profile.outer(profile)[None, None]


def _convolve(x: Tensor, kernel: Tensor, boundary: Boundary) -> Tensor:
    (height, width), (rows, columns) = x.shape[2:], kernel.shape[2:]
    check_padded("blur", (x.shape[1], height + rows - 1, width + columns - 1))
    padded = _extend(x, rows, columns, boundary)
    # Up to 9 × 9, direct sums beat the FFT on a CPU in float32. On a GPU they could run in TF32, with 10 bits.
    if rows * columns <= 81 and x.is_cpu and x.dtype == torch.float32:
        weights = kernel.flip(2, 3).expand(*x.shape[:2], -1, -1).reshape(-1, 1, rows, columns)
        return functional.conv2d(padded.flatten(0, 1), weights, groups=len(weights)).reshape(x.shape)
    size = [fast_length(side) for side in padded.shape[2:]]
    product = torch.fft.rfft2(padded, size) * torch.fft.rfft2(kernel, size)
    # What the transform wraps round lands before these indices.
    return torch.fft.irfft2(product, size)[..., rows - 1 : rows - 1 + height, columns - 1 : columns - 1 + width]


def _extend(x: Tensor, rows: int, columns: int, boundary: Boundary) -> Tensor:
    """The image with every pixel that a kernel of this size reaches."""
    if rows // 2 < x.shape[2] and columns // 2 < x.shape[3]:
        return functional.pad(x, ((columns - 1) // 2, columns // 2, (rows - 1) // 2, rows // 2), boundary)
    # Torch's own padding stops at one reflection.
    for dim, size in ((2, rows), (3, columns)):
        side = x.shape[dim]
        period = side if boundary == "circular" else max(2 * side - 2, 1)
        index = torch.arange(-((size - 1) // 2), side + size // 2, device=x.device) % period
        x = x.index_select(dim, torch.where(index < side, index, period - index))
    return x


def fast_length(least: int) -> int:
    """A length from `least` on that is a small odd number times a power of two."""
    return min(odd << ((least - 1) // odd).bit_length() for odd in (1, 3, 5, 9, 15))
