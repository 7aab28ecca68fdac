"""A row owns its randomness, so its batch, its worker and its device change nothing."""

import hashlib
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

if TYPE_CHECKING:
    from numpy.random import Generator

_GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_MIXING = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)


class NoiseSource(Protocol):
    def __call__(self, like: Tensor, /) -> Tensor:
        """Standard normal noise with the shape, type and device of `like`, as `torch.randn_like` gives."""


def row_generator(seed: int, row_id: str | int, purpose: str, draw: int = 0) -> "Generator":
    # NumPy takes the whole key. Torch's CPU generator keeps 32 bits, so among 100,000 rows two would be twins.
    import numpy as np

    key = hashlib.sha256(json.dumps([seed, str(row_id), purpose, draw]).encode()).digest()
    return np.random.Generator(np.random.PCG64(int.from_bytes(key)))


class RowNoise:
    """A `NoiseSource` with one stream for each row of a batch."""

    def __init__(self, seed: int, ids: Sequence[str | int], purpose: str, draw: int = 0) -> None:
        self._generators = [row_generator(seed, row_id, purpose, draw) for row_id in ids]

    def __call__(self, like: Tensor) -> Tensor:
        # From pinned memory, the copy to a GPU does not wait for the kernels before it.
        noise = torch.empty(like.shape, dtype=torch.float32, pin_memory=like.is_cuda)
        for generator, row in zip(self._generators, noise.numpy(), strict=True):
            generator.standard_normal(dtype="float32", out=row)
        return noise.to(like.device, non_blocking=True).to(like.dtype)


class PositionNoise:
    """A `NoiseSource` for one window of large images. It computes each value from its place, on the images' device.

    Windows that overlap therefore get the same noise there. `origin` and `size` are in the pixels of the unknown, and
    an image that is asked for may be a whole fraction of that size. The hash is SplitMix64 (Steele et al., 2014).
    """

    def __init__(
        self, seed: int, ids: Sequence[str | int], purpose: str, draw: int, origin: Sequence[int], size: Sequence[int]
    ) -> None:
        self._generators = [row_generator(seed, row_id, purpose, draw) for row_id in ids]
        self._origin, self._size = origin, size

    def __call__(self, like: Tensor) -> Tensor:
        planes = like.shape[1:] if like.ndim == 4 else (1, 1, like[0].numel())
        keys = torch.tensor([generator.integers(2**63, size=planes[0]).tolist() for generator in self._generators])
        down, across = (
            torch.arange(side, device=like.device) + start * side // whole
            for side, start, whole in zip(planes[1:], self._origin, self._size, strict=True)
        )
        state = keys.to(like.device, non_blocking=True)[..., None, None] + (down[:, None] << 32) * _GOLDEN_GAMMA
        state = state + across * _GOLDEN_GAMMA
        for shift, multiplier in _MIXING:
            # Torch's integers are signed, so the bits that a shift brings in are masked.
            state.bitwise_xor_((state >> shift).bitwise_and_(2 ** (64 - shift) - 1)).mul_(multiplier)
        uniform = (state >> 40).float().add_(0.5).div_(2**23)
        return uniform.erfinv_().mul_(2**0.5).to(like.dtype).reshape(like.shape)
