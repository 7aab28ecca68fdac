"""3 × 3 convolutions by Winograd's F(4 × 4, 3 × 3), with the matrices of Lavin and Gray (2016).

A block of 4 × 4 outputs takes 36 products for each pair of channels instead of 144. That pays on a CPU in fp32, where
torch convolves directly. The transformed kernels are four times as large, and rounding errors about ten times.
"""

from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

LEAST_CHANNELS = 64
"""With fewer channels, the transforms cost more than the saved multiplications."""
LEAST_BLOCKS = 16
"""With fewer blocks in a batch, reading the transformed kernels costs more than the algorithm saves."""
BLOCKS_AT_ONCE = 256
"""So that they stay in the cache from one transform to the other."""

_INPUT = torch.tensor(
    [
        [4.0, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_KERNEL = torch.tensor([[6.0, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]])
"""Times 24, so that it is exact."""
_OUTPUT = torch.tensor([[1.0, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])
_INPUT, _KERNEL, _OUTPUT = (torch.kron(each, each) for each in (_INPUT, _KERNEL, _OUTPUT))


def suits(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
    return (
        type(layer) is nn.Conv2d
        and (layer.kernel_size, layer.stride, layer.padding, layer.dilation) == ((3, 3), (1, 1), (1, 1), (1, 1))
        and (layer.groups, layer.padding_mode) == (1, "zeros")
        and min(layer.in_channels, layer.out_channels) >= LEAST_CHANNELS
    )


class WinogradConv2d(nn.Conv2d):
    kernels: Tensor
    """(36, in, out)."""

    @classmethod
    def take_over(cls, layer: nn.Conv2d) -> None:
        layer.register_buffer("kernels", _transformed(layer.weight.detach()), persistent=False)
        layer.__class__ = cls

    def forward(self, x: Tensor) -> Tensor:
        if x[:, 0].numel() < 16 * LEAST_BLOCKS:
            return super().forward(x)
        return _OfInput.apply(x, self.kernels, self.bias)


class _OfInput(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, kernels: Tensor, bias: Tensor | None) -> Tensor:
        context.kernels = kernels
        return _convolve(x, _INPUT, kernels, _OUTPUT, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None, None]:
        """That convolves with the kernel turned by 180°. Turning the blocks instead saves a second set of kernels."""
        return _convolve(slope, _INPUT.flip(1), context.kernels.mT, _OUTPUT.flip(0), None), None, None


class TrainedWinogradConv2d(nn.Conv2d):
    """The same for a layer that is being trained. Its kernels are transformed anew in each pass."""

    def forward(self, x: Tensor) -> Tensor:
        if x[:, 0].numel() < 16 * LEAST_BLOCKS:
            return super().forward(x)
        return _OfInputAndWeight.apply(x, self.weight, self.bias)


class _OfInputAndWeight(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        kernels = _transformed(weight)
        context.save_for_backward(x, kernels)
        return _convolve(x, _INPUT, kernels, _OUTPUT, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The input's gradient is linear in the kernels, and theirs is that of its inner product with the input."""
        x, kernels = context.saved_tensors
        of_kernels = torch.zeros_like(kernels)
        of_x = _convolve(slope, _INPUT.flip(1), kernels.mT, _OUTPUT.flip(0), None, (x, of_kernels))
        of_weight = (_KERNEL.to(x).T / 24**2 @ of_kernels.flatten(1)).view(3, 3, *kernels.shape[1:])
        return of_x, of_weight.permute(3, 2, 0, 1), slope.sum(dim=(0, 2, 3)) if context.needs_input_grad[2] else None


def _transformed(weight: Tensor) -> Tensor:
    """(36, in, out)."""
    return torch.tensordot(_KERNEL.to(weight) / 24**2, weight.permute(2, 3, 1, 0).flatten(0, 1), dims=1)


def _convolve(
    x: Tensor,
    before: Tensor,
    kernels: Tensor,
    after: Tensor,
    bias: Tensor | None,
    paired: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """`paired` is an image like the result, and where to add their inner product's gradient in `kernels.mT`."""
    (rows, channels, height, width), outputs = x.shape, kernels.shape[2]
    down, across = -(-height // 4), -(-width // 4)
    before, after, bias = before.to(x), after.to(x), x.new_zeros(()) if bias is None else bias
    y = x.new_empty(rows, down, 4, across, 4, outputs)
    if paired:
        other = nn.functional.pad(paired[0].permute(0, 2, 3, 1), (0, 0, 0, -width % 4, 0, -height % 4)).reshape(y.shape)
    lines = max(1, BLOCKS_AT_ONCE // across)
    images = max(1, lines // down)
    for first in range(0, rows, images):
        some = x[first : first + images].permute(0, 2, 3, 1)
        # Torch's own padding would first fill all of it with zeros.
        padded = x.new_empty(len(some), 4 * down + 2, 4 * across + 2, channels)
        padded[:, 1 : height + 1, 1 : width + 1] = some
        for edge in (padded[:, 0], padded[:, height + 1 :], padded[:, :, 0], padded[:, :, width + 1 :]):
            edge.zero_()
        blocks = padded.unfold(1, 6, 4).unfold(2, 6, 4).movedim(3, 5)
        for top in range(0, down, lines):
            band = slice(first, first + images), slice(top, top + lines)
            spectra = _each(before, blocks[:, band[1]].reshape(-1, 36, channels)).transpose(0, 1)
            place = y[band].transpose(2, 3)
            torch.add(_each(after, (spectra @ kernels).transpose(0, 1)).view(place.shape), bias, out=place)
            if paired:
                weights = _each(after.T, other[band].transpose(2, 3).reshape(-1, 16, outputs))
                paired[1].baddbmm_(weights.permute(1, 2, 0), spectra)
    whole = y.view(rows, 4 * down, 4 * across, outputs).permute(0, 3, 1, 2)
    # Detached, since autograd would not let the caller change a view in place.
    return whole[..., :height, :width].contiguous(memory_format=torch.channels_last).detach()


def _each(transform: Tensor, blocks: Tensor) -> Tensor:
    return torch.bmm(transform.expand(len(blocks), -1, -1), blocks)
