"""A denoiser that takes a large image tile by tile, so that the network's memory does not grow with the image."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, Self

import torch
from torch import Tensor

from pipeline.diffusion.denoiser import Denoiser, mean_and_variance
from pipeline.diffusion.noise_profile import NoiseProfile, told
from pipeline.inverse.windows import release_freed_memory
from pipeline.networks.prior import PriorConfig

LOCAL_SIDE, LEAST_SIDE = 512, 64
_SIDE_TO_SAVE_MEMORY = 320
"""On a CPU this saves about 0.2 GB. So would a release after each full tile, but its page faults cost more time."""
_OVERLAP, _TILES_AT_ONCE = 48, 8
_GRID = 16
"""Tiles start at multiples of this, so that a network's strides fall on the pixels that they would without tiles."""

Tile = tuple[tuple[Any, ...], Tensor]


@dataclass(frozen=True)
class Tiled:
    denoiser: Denoiser
    side: int
    overlap: int
    pixels_at_once: int = 0
    """On a GPU, tiles of one shape are batched up to this many pixels. A CPU gains nothing from that."""
    releases_memory: bool = False
    """Whether the heap's gaps are given back around each pass, so that they do not add to a solver's own peak."""

    @classmethod
    def of(cls, denoiser: Denoiser, card: PriorConfig, side: int | None = None, saves_memory: bool = False) -> Self:
        """A network that looks at all of its input gets tiles near the size that it was trained on."""
        local = _SIDE_TO_SAVE_MEMORY if saves_memory else LOCAL_SIDE
        own = local if card.network.is_local() else (2 if card.patches else 4) * max(card.size)
        side = max(side or max(own, 2 * LEAST_SIDE), LEAST_SIDE)
        return cls(
            denoiser,
            side,
            min(_OVERLAP, side // 2 // _GRID * _GRID),
            _TILES_AT_ONCE * side**2 if side <= LOCAL_SIDE else 0,
            saves_memory,
        )

    def with_variance(self, noisy: Tensor, sigma: Tensor, label: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        if max(noisy.shape[2:]) <= self.side:
            return mean_and_variance(self.denoiser, noisy, sigma, label)
        return _ByTiles.apply(noisy, sigma, label, self)

    def __call__(
        self, noisy: Tensor, sigma: Tensor, label: Tensor | None = None, profile: NoiseProfile | None = None
    ) -> Tensor:
        if profile is None:
            return self.with_variance(noisy, sigma, label)[0]
        if max(noisy.shape[2:]) <= self.side:
            return told(self.denoiser, profile)(noisy, sigma, label)
        return self.blended(noisy, sigma, label, profile)[0]

    def blended(
        self, noisy: Tensor, sigma: Tensor, label: Tensor | None, profile: NoiseProfile | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The mean and the learned variance, if there is one, from all tiles."""
        self._release()
        means, mixes = torch.zeros_like(noisy), None
        for batch in self._batches(noisy):
            stacked, repeated = partial(_stacked, [tile for tile, _ in batch]), partial(_repeated, len(batch))
            own = profile and profile.by_place(stacked)._replace(
                spectrum=repeated(profile.spectrum), lost=repeated(profile.lost)
            )
            arguments = stacked(noisy), sigma.repeat(len(batch)), repeated(label)
            mean, mix = mean_and_variance(told(self.denoiser, own), *arguments)
            if mix is not None and mixes is None:
                mixes = torch.zeros_like(noisy)
            for whole, values in ((means, mean), (mixes, mix)):
                if whole is not None and values is not None:
                    for (tile, weight), part in zip(batch, values.split(len(noisy)), strict=True):
                        whole[tile].addcmul_(weight, part)
        self._release()
        return means, mixes

    def _release(self) -> None:
        if self.releases_memory:
            release_freed_memory()

    def _batches(self, image: Tensor) -> Iterator[list[Tile]]:
        by_shape: dict[torch.Size, list[Tile]] = defaultdict(list)
        for tile, weight in self.tiles(image):
            batch = by_shape[weight.shape]
            batch.append((tile, weight))
            if image.is_cpu or (len(batch) + 1) * len(image) * self.side**2 > self.pixels_at_once:
                yield by_shape.pop(weight.shape)
        yield from by_shape.values()

    def tiles(self, image: Tensor) -> Iterator[Tile]:
        """Yield each tile's index into the image, and its blending weights. A pixel's weights add up to 1."""
        for (rows, down), (columns, across) in product(*(self._spans(side, image) for side in image.shape[2:])):
            yield (..., rows, columns), down[:, None] * across

    def _spans(self, length: int, like: Tensor) -> list[tuple[slice, Tensor]]:
        longest = (self.side - self.overlap) // _GRID * _GRID
        count = 1 if length <= self.side else math.ceil((length - self.overlap) / longest)
        step = max(_GRID, math.ceil((length - self.overlap) / count / _GRID) * _GRID)
        starts = range(0, length - self.overlap, step) if count > 1 else range(1)
        # A tile's outer third is not used at all, since the network saw too little around it.
        rise = (3 * (torch.arange(self.overlap).to(like) + 0.5) / self.overlap - 1).clamp(0, 1)
        spans = []
        for start in starts:
            stop = length if start == starts[-1] else start + step + self.overlap
            weight = like.new_ones(stop - start)
            if start:
                weight[: self.overlap] *= rise
            if stop < length:
                weight[-self.overlap :] *= 1 - rise
            spans.append((slice(start, stop), weight))
        total = like.new_zeros(length)
        for span, weight in spans:
            total[span] += weight
        return [(span, weight / total[span]) for span, weight in spans]


def _stacked(tiles: list[tuple[Any, ...]], planes: Tensor) -> Tensor:
    return torch.cat([planes[tile] for tile in tiles])


def _repeated(count: int, rows: Tensor | None) -> Tensor | None:
    return rows if rows is None else torch.cat([rows] * count)


class _ByTiles(torch.autograd.Function):
    """The backward pass recomputes each tile, since storing activations would undo the saving in memory."""

    @staticmethod
    def forward(
        context: Any, noisy: Tensor, sigma: Tensor, label: Tensor | None, tiled: Tiled
    ) -> tuple[Tensor, Tensor | None]:
        context.save_for_backward(noisy, sigma)
        context.label, context.tiled = label, tiled
        means, mixes = tiled.blended(noisy, sigma, label)
        if mixes is not None:
            context.mark_non_differentiable(mixes)
        return means, mixes

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, slope: Tensor, _: Tensor | None) -> tuple[Tensor, None, None, None]:
        noisy, sigma = context.saved_tensors
        total = torch.zeros_like(noisy)
        for tile, weight in context.tiled.tiles(noisy):
            with torch.enable_grad():
                part = noisy[tile].detach().requires_grad_()
                mean = context.tiled.denoiser(part, sigma, context.label)
            total[tile] += torch.autograd.grad(mean, part, weight * slope[tile])[0]
        return total, None, None, None
