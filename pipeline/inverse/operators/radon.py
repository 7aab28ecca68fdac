"""Computed tomography with parallel beams, in scikit-image's geometry."""

import math
from typing import TYPE_CHECKING, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from pipeline.errors import BadRow
from pipeline.inverse.operators.base import Operator, Shape, Tensors, check_padded
from pipeline.inverse.operators.projector import interpolate_back, project

if TYPE_CHECKING:
    from numpy.random import Generator

_DRAWN_VIEWS = 180


class Radon(Operator):
    """Parallel-beam CT: the sinogram (C, detectors, views) of `skimage.transform.radon`, at the row's angles."""

    kind: Literal["radon"] = "radon"
    views: int | None = Field(
        None, ge=1, le=10_000, description="For a row without angles: this many, evenly spaced from 0° to below 180°."
    )
    circle: bool = Field(
        True, description="As in scikit-image: the detector is as wide as a square image, or else as its diagonal."
    )

    columns: ClassVar[tuple[str, ...]] = ("angles",)
    mixes_channels: ClassVar[bool] = False

    def __call__(self, x: Tensor, tensors: Tensors) -> Tensor:
        angles, detectors = self._angles(x, tensors), self._detectors(tuple(x.shape[2:]))
        check_padded(self.kind, (x.shape[1], detectors, max(detectors, angles.shape[1])))
        return project(x, angles, detectors)

    def plain_reconstruction(self, y: Tensor, x_shape: Shape, tensors: Tensors) -> Tensor:
        """Filtered back-projection with the ramp filter (Kak and Slaney, chapter 3)."""
        detectors, views = y.shape[2:]
        # The filter's tails reach past the detector, to where the image's corners land.
        margin = math.ceil(0.21 * detectors) + 1
        length = 2 ** math.ceil(math.log2(2 * (detectors + margin)))
        lags = torch.arange(length, dtype=y.dtype, device=y.device)
        lags = lags.minimum(length - lags)
        ramp = torch.where(lags == 0, 0.25, -(lags % 2) / (math.pi * lags.clamp_min(1)).square())
        filtered = torch.fft.irfft(torch.fft.rfft(y, length, dim=2) * torch.fft.rfft(ramp)[:, None], length, dim=2)
        filtered = filtered.roll(margin, dims=2)[:, :, : detectors + 2 * margin]
        x = interpolate_back(filtered, self._angles(y, tensors), x_shape[1:]) * (math.pi / views)
        offsets = torch.arange(detectors, device=y.device) - detectors // 2
        return x * (offsets[:, None].square() + offsets.square() <= (detectors // 2) ** 2) if self.circle else x

    def transfer(self, tensors: Tensors, like: Tensor) -> Tensor:
        """By the Fourier slice theorem, V views weigh the frequency f by V / πf where their slices overlap.

        Further out, each slice stands alone and has the weight of one ray's length.
        """
        views, side = self._angles(like, tensors).shape[1], max(like.shape[2:])
        down, across = (torch.arange(n, dtype=like.dtype, device=like.device) / (2 * n) for n in like.shape[2:])
        overlapping = views / (math.pi * down[:, None].hypot(across)).clamp_min(1 / side)
        return overlapping.clamp_min(side)[None, None]

    def intensity_scale(self, x_shape: Shape) -> float:
        """A ray adds up the independent errors of its pixels. The line integral of white would be far too large."""
        return math.sqrt(max(x_shape[1:]))

    def needs(self) -> tuple[str, ...]:
        return () if self.views else self.columns

    def check(self, tensors: Tensors) -> None:
        angles = tensors.get("angles")
        if angles is not None and angles.numel() > 2 and 2 < angles.max() - angles.min() <= 2 * math.pi + 1e-3:
            raise BadRow(
                f"angles run only from {angles.min():.3g} to {angles.max():.3g}, so they seem to be in radians. "
                "Give them in degrees."
            )

    def linear(self) -> bool:
        return True

    def unknown_shape(self, y_shape: Shape) -> Shape:
        if len(y_shape) != 3:
            raise BadRow(f"y_shape is {list(y_shape)}, but radon makes [channels, detectors, views].")
        side = y_shape[1] if self.circle else max(1, math.floor(y_shape[1] / math.sqrt(2)))
        return y_shape[0], side, side

    def draw(self, x_shape: Shape, given: Tensors, generator: "Generator") -> dict[str, Tensor]:
        return {"angles": _evenly_spaced(self.views or _DRAWN_VIEWS, torch.empty(0)), **given}

    def stored(self) -> Operator:
        return self.model_copy(update={"views": None})

    def _detectors(self, size: Shape) -> int:
        if not self.circle:
            return math.ceil(math.sqrt(2) * max(size))
        if size[0] != size[1]:
            raise BadRow(f"radon needs a square image, but its height and width are {list(size)}. Set circle=false.")
        return size[0]

    def _angles(self, like: Tensor, tensors: Tensors) -> Tensor:
        """(B, V), in degrees."""
        if "angles" not in tensors:
            if self.views is None:
                raise BadRow("radon needs angles, and there are none. Supply them in degrees, or set views.")
            return _evenly_spaced(self.views, like).expand(len(like), -1)
        angles = tensors["angles"]
        if angles.ndim != 2 or not angles.shape[1]:
            raise BadRow(f"angles_shape is {list(angles.shape[1:])}. It must be [views], which is at least 1.")
        return angles.expand(len(like), -1)


def _evenly_spaced(views: int, like: Tensor) -> Tensor:
    return torch.arange(views, dtype=like.dtype, device=like.device) * 180 / views
