"""The small network that tells faded dyes from a scene's own colours, and proposes a curve for each dye."""

import math
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

WEIGHTS = Path(__file__).with_name("weights.safetensors")
SOUND, FADED, MONOCHROME = range(3)
_FEATURES, _OF_THUMBNAIL, _DEGREE = 358, 280, 4


class FadingNetwork(nn.Module):
    """Three perceptrons on the features of `describe`. `scripts/train_fading.py` trains them."""

    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(_FEATURES))
        self.register_buffer("std", torch.ones(_FEATURES))
        self.judges = nn.ModuleList([_perceptron(_FEATURES, 160, 3), _perceptron(_OF_THUMBNAIL, 128, 3)])
        self.regressor = _perceptron(_FEATURES, 192, 4 * (_DEGREE + 1) + 1)

    def opinions(self, features: Tensor) -> Tensor:
        """Each judge's logits (B, 3, 2). The second does not see the extremes, so one speck cannot mislead both."""
        standard = self._standard(features)
        return torch.stack([self.judges[0](standard), self.judges[1](standard[:, :_OF_THUMBNAIL])], dim=2)

    def classify(self, features: Tensor) -> Tensor:
        """The logits (B, 3) of `SOUND`, `FADED` and `MONOCHROME`."""
        return self.opinions(features).mean(dim=2)

    def restore(self, features: Tensor, ends: Tensor, values: Tensor) -> Tensor:
        """What `values` (B, 3, N), which lie between `ends` (B, 3, 2), were before the picture faded.

        Each curve is a Bernstein polynomial with rising coefficients, so it is smooth and monotone.
        """
        output = self.regressor(self._standard(features))
        kept, terms = output[:, :1, None].sigmoid(), output[:, 1:].unflatten(1, (4, -1))
        low, span = ends[..., :1], ends.diff()
        ramp = torch.linspace(0, 1, _DEGREE + 1, dtype=features.dtype, device=features.device)
        coefficients = ramp.lerp(low + span * ramp, kept) + 0.3 * terms[:, :1] + 0.1 * terms[:, 1:]
        coefficients = coefficients.cummax(dim=2).values
        t = ((values - low) / span).clamp(0, 1)
        basis = torch.stack([math.comb(_DEGREE, k) * t**k * (1 - t) ** (_DEGREE - k) for k in range(_DEGREE + 1)], 2)
        return (coefficients[..., None] * basis).sum(dim=2)

    def _standard(self, features: Tensor) -> Tensor:
        return ((features - self.mean) / self.std).clamp(-6, 6)


def _perceptron(inputs: int, width: int, outputs: int) -> nn.Module:
    hidden = [nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


@cache
def shipped_network(device: torch.device) -> FadingNetwork:
    # On the meta device, the layers draw nothing from the caller's random numbers.
    with torch.device("meta"):
        network = FadingNetwork()
    network.load_state_dict({name: each.float() for name, each in load_file(WEIGHTS).items()}, assign=True)
    return network.requires_grad_(False).to(device)
