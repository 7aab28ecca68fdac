"""How many rows a worker takes at once: what its free memory holds, and half as many whenever that runs out."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from pipeline.inference.engine.batching import EncodedImage
from pipeline.networks.acceleration.optimise import activation_bytes
from pipeline.networks.prior import Prior

_PROBE_SIDE = 32
_USED_SHARE = 0.5
"""Of the free memory, for activations. The rest is for the gradients, the operator and the libraries' work space."""


def _bytes_a_pixel(prior: Prior, device: torch.device) -> float:
    x = torch.zeros(1, prior.card.channels, _PROBE_SIDE, _PROBE_SIDE, device=device, requires_grad=True)
    return activation_bytes(prior, x) / _PROBE_SIDE**2


def is_out_of_memory(error: Exception) -> bool:
    # On a CPU, torch raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


class MemoryBudget:
    """How many rows of a batch fit into a worker's memory. A batch's rows must be of one size."""

    def __init__(self, prior: Prior | None, device: torch.device, free_bytes: int) -> None:
        self._pixels = _USED_SHARE * free_bytes / _bytes_a_pixel(prior, device) if prior else math.inf
        self._picture_pixels = math.prod(prior.card.size) if prior else 1

    def rows(self, batch: Sequence[Any]) -> int:
        return max(1, int(min(len(batch), self._pixels / self._pixels_of(batch[0]))))

    def ran_out(self, batch: Sequence[Any]) -> None:
        self._pixels = min(self._pixels, len(batch) // 2 * self._pixels_of(batch[0]))

    def _pixels_of(self, row: Any) -> int:
        """A row's pixels. A clean image counts with the prior's size, to which it is resized."""
        return self._picture_pixels if isinstance(row, EncodedImage) else max(1, row.pixels)
