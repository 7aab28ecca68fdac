"""The small network that tells faded dyes from a scene's own colours, and proposes a curve for each dye."""

import math
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

WEIGHTS = Path(__file__).with_name("weights.safetensors")
SOUND, FADED, MONOCHROME = range(3)
_FEATURES, _WIDTH, _DEGREE = 280, 160, 4


class FadingNetwork(nn.Module):
    """Two perceptrons on the features of `describe`. `scripts/train_fading.py` trains them."""

    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(_FEATURES))
        self.register_buffer("std", torch.ones(_FEATURES))
        self.classifier, self.regressor = _perceptron(3), _perceptron(4 * (_DEGREE + 1) + 1)

    def classify(self, features: Tensor) -> Tensor:
        """The logits (B, 3) of `SOUND`, `FADED` and `MONOCHROME`."""
        return self.classifier(self._standard(features))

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


def _perceptron(outputs: int) -> nn.Module:
    hidden = [nn.Linear(_FEATURES, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, _WIDTH), nn.SiLU()]
    return nn.Sequential(*hidden, nn.Linear(_WIDTH, outputs))


@cache
def shipped_network(device: torch.device) -> FadingNetwork:
    # On the meta device, the layers draw nothing from the caller's random numbers.
    with torch.device("meta"):
        network = FadingNetwork()
    network.load_state_dict({name: each.float() for name, each in load_file(WEIGHTS).items()}, assign=True)
    return network.requires_grad_(False).to(device)
