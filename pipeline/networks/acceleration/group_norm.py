"""Group normalisation with frozen weights, whose gradient is quick on a CPU in bf16."""

from typing import Any

import torch
from torch import Tensor, nn


class FrozenGroupNorm(nn.GroupNorm):
    """Torch's own gradient for channels-last images takes a fifth of a whole pass."""

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad and x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last):
            return _GroupNormOfInput.apply(x, self)
        return super().forward(x)


class _GroupNormOfInput(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, layer: nn.GroupNorm) -> Tensor:
        rows, channels, height, width = x.shape
        normed, mean, scale = torch.native_group_norm(
            x, layer.weight, layer.bias, rows, channels, height * width, layer.num_groups, layer.eps
        )
        context.save_for_backward(x, layer.weight, mean, scale)
        return normed

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None]:
        """s (g - mean(g) - s² c mean(g c)), with g = weight × slope, c = x - mean, s = 1 / deviation, by group."""
        x, weight, mean, scale = context.saved_tensors
        rows, groups = mean.shape
        width = x.shape[1] // groups

        def by_channel(values: Tensor) -> Tensor:
            return values.repeat_interleave(width, dim=1)[:, :, None, None]

        def group_mean(values: Tensor) -> Tensor:
            sums = values.movedim(1, 3).reshape(rows, -1, x.shape[1]).sum(dim=1) * weight
            return sums.reshape(rows, groups, width).sum(dim=2) / (x[0].numel() / groups)

        centred = x - by_channel(mean).to(x)
        along, shift = -(scale**3) * group_mean(slope * centred), -scale * group_mean(slope)
        result = centred.mul_(by_channel(along).to(x)).add_(by_channel(shift).to(x))
        return result.addcmul_(slope, (by_channel(scale) * weight[:, None, None]).to(x)), None
