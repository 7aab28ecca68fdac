"""Muon (Jordan et al., 2024): each weight matrix moves along its momentum, with all singular values set to about 1."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

MOMENTUM = 0.9
WEIGHT_DECAY = 0.1
_RMS = 0.2
"""The RMS of an update at a learning rate of 1. It is about Adam's, so that one rate suits both."""
_LEAST_SIDE = 16
_ITERATIONS, _QUINTIC = 5, (3.4445, -4.7750, 2.0315)


def hidden_matrices(network: nn.Module) -> list[nn.Parameter]:
    """Without the layers that have pixels on one side, and tables of classes: those are left to Adam."""
    layers = (each for each in network.modules() if isinstance(each, nn.Conv1d | nn.Conv2d | nn.ConvTranspose2d))
    return [
        each.weight
        for each in layers
        if isinstance(each.weight, nn.Parameter) and min(len(each.weight), each.weight[0].numel()) >= _LEAST_SIDE
    ]


def orthogonalised(matrices: Tensor) -> Tensor:
    """(N, rows, columns), by Newton-Schulz steps. They run on the Gram matrix, which is far smaller for a kernel."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    gram, whole = x @ x.mT, None
    first, third, fifth = _QUINTIC
    for left in reversed(range(_ITERATIONS)):
        factor = torch.baddbmm(gram, gram, gram, beta=third, alpha=fifth)
        factor.diagonal(dim1=1, dim2=2).add_(first)
        whole = factor if whole is None else factor @ whole
        gram = factor @ gram @ factor if left else gram
    return whole @ x


class Muon(torch.optim.Optimizer):
    """torch's own takes no kernels, and computes in bf16, which most CPUs emulate."""

    _step_supports_amp_scaling = True
    """fp16's GradScaler then sets `found_inf` for a step, and does not wait for the GPU to read it."""

    def __init__(self, weights: Iterable[nn.Parameter]) -> None:
        super().__init__(weights, {"lr": 0.0})
        self._alike: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for weight in self.param_groups[0]["params"]:
            self.state[weight] = {"momentum": torch.zeros_like(weight)}
            self._alike[weight.shape].append(weight)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        rate, overflow = self.param_groups[0]["lr"], getattr(self, "found_inf", None)
        for weights in self._alike.values():
            gradients: list[Any] = [each.grad for each in weights]
            momenta = [self.state[each]["momentum"] for each in weights]
            if overflow is not None:
                # In a step that overflowed, the momenta stay as they are, and so do the weights below.
                gradients = [torch.where(overflow > 0, *pair) for pair in zip(momenta, gradients, strict=True)]
            torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
            # Channels-last, as the weights lie in memory.
            ahead = torch.stack([each.movedim(1, -1) for each in torch._foreach_lerp(gradients, momenta, MOMENTUM)])
            updates = orthogonalised(ahead.flatten(2))
            size = _RMS * max(updates.shape[1:]) ** 0.5
            if overflow is None:
                torch._foreach_mul_(weights, 1 - rate * WEIGHT_DECAY)
            else:
                torch._foreach_mul_(weights, torch.where(overflow > 0, 1, 1 - rate * WEIGHT_DECAY))
                updates *= overflow == 0
            torch._foreach_add_(weights, updates.reshape(ahead.shape).movedim(-1, 2).unbind(), alpha=-rate * size)
