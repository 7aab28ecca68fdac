"""The exponential moving average of a network's weights."""

import copy

import torch
from torch import nn

HALF_LIFE_SHARE = 0.05
MAX_HALF_LIFE_IMAGES = 500_000


def ema_decay(step: int, batch_size: int, longest: int = MAX_HALF_LIFE_IMAGES) -> float:
    """The decay at step 1, 2, …: the half-life is a fraction of the images seen, as in EDM, so short runs work too."""
    half_life = min(longest, HALF_LIFE_SHARE * step * batch_size)
    return 0.5 ** (batch_size / half_life)


class EMA:
    def __init__(self, network: nn.Module) -> None:
        self.network = copy.deepcopy(network).eval().requires_grad_(False)
        self._averages: list[torch.Tensor] = list(self.network.parameters())
        self._weights: list[torch.Tensor] = list(network.parameters())

    @torch.no_grad()
    def update(self, decay: float) -> None:
        torch._foreach_lerp_(self._averages, self._weights, 1 - decay)
