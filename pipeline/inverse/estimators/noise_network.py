"""A small network that reads a picture's noise off the statistics of its cells, however many there are.

Each cell votes for the noise's spectrum, and attention decides whose votes count, as in a Deep Set (Zaheer et al.,
2017). `scripts/train_noise_network.py` trains it on simulated noise.
"""

import functools
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from pipeline.inverse.estimators.noise_features import FEATURES, TABLE_FEATURES, Cells

WEIGHTS = Path(__file__).with_name("noise.safetensors")
QUANTILES = (0.1, 0.5, 0.9)
_POWERS, _WIDTH, _HEADS, _CONTEXT, _TONES = 30, 64, 8, 160, 7


class Reading(NamedTuple):
    """Logarithms of powers, in squared levels of 255."""

    spectrum: Tensor
    """(B, 3, 10): of each colour component, at `noise.FREQUENCIES`."""
    variance: Tensor
    """(B, 3): the `QUANTILES` of the noise's variance."""
    local: Tensor
    """(B, cells): each cell's variance, over the picture's."""


def hats(values: Tensor, count: int) -> Tensor:
    """(…, count): the weights that interpolate linearly at `values`, between knots spread evenly over [0, 1]."""
    knots = torch.arange(count, device=values.device)
    return (1 - (values.clamp(0, 1)[..., None] * (count - 1) - knots).abs()).clamp_min(0)


def _perceptron(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


class NoiseNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.tables = nn.Linear(FEATURES, 2 * _WIDTH), nn.Linear(TABLE_FEATURES, _CONTEXT)
        self.cell, self.again = nn.Linear(2 * _WIDTH, _WIDTH), _perceptron(_WIDTH, _WIDTH, _WIDTH)
        self.attentions = nn.ModuleList(nn.Linear(_WIDTH, count) for count in (_HEADS, _HEADS, 1))
        self.gathers = nn.ModuleList(nn.Linear(_WIDTH + _HEADS * _POWERS + _WIDTH, _CONTEXT) for _ in range(2))
        self.thoughts = nn.ModuleList(_perceptron(_CONTEXT, _CONTEXT, _CONTEXT) for _ in range(2))
        self.to_cells, self.to_tones = nn.Linear(_CONTEXT, _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.local = nn.Linear(_WIDTH, 1)
        self.head = _perceptron(_CONTEXT, _CONTEXT, _POWERS + len(QUANTILES))

    def forward(self, cells: Cells, tables: Tensor, whitened: Tensor | None = None) -> Reading:
        """For a batch of pictures. Training gives the stem `whitened` features, and folds that into it afterwards."""
        x = self.cell(F.relu(self.stem(cells.features if whitened is None else whitened)))
        powers, ignored = cells.features[..., :_POWERS], torch.where(cells.counts, 0, -1e4)[..., None]
        context, _ = self._gather(0, x, powers, ignored, self.tables(tables))
        # Cells of like brightness have like noise, so each one hears of the most telling among its own kind.
        tones = hats(cells.brightness, _TONES)
        peers = tones @ self.to_tones((self.attentions[2](x) + ignored + (tones + 1e-6).log()).softmax(dim=1).mT @ x)
        x = x + self.again(x + peers + self.to_cells(context)[:, None])
        context, votes = self._gather(1, x, powers, ignored, context)
        spectrum, variance = self.head(context).split([_POWERS, len(QUANTILES)], dim=1)
        level = votes[:, 0, 2:6].mean(dim=1, keepdim=True)
        return Reading((votes[:, 0] + 2 * spectrum).unflatten(1, (3, -1)), level + 2 * variance, self.local(x)[..., 0])

    def _gather(self, index: int, x: Tensor, powers: Tensor, ignored: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """The picture's context, with what each head of attention finds added, and each head's mean of the powers."""
        # Attention starts from the quietest cells, as a classical estimator's would.
        quiet = -powers[..., 1:7].mean(dim=2, keepdim=True) * torch.linspace(2, 0, _HEADS, device=x.device)
        weights = (2 * self.attentions[index](x) + quiet + ignored).softmax(dim=1).mT
        votes, pooled = weights @ powers, weights @ x
        shares = pooled.unflatten(2, (_HEADS, -1)).diagonal(dim1=1, dim2=2).flatten(1)
        contrasts = torch.cat([votes[:, :1] / 4, (votes[:, 1:] - votes[:, :1]) / 2], dim=1).flatten(1)
        context = context + self.gathers[index](torch.cat([shares, contrasts, pooled[:, 0]], dim=1))
        return context + self.thoughts[index](context), votes


@functools.lru_cache(maxsize=4)
@torch.inference_mode(False)
def trained_network(device: torch.device) -> NoiseNetwork:
    with torch.device("meta"):
        network = NoiseNetwork()
    network.load_state_dict({name: each.float() for name, each in load_file(WEIGHTS).items()}, assign=True)
    return network.requires_grad_(False).to(device)
