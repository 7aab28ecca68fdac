"""Parallel MRI on a Cartesian grid, in the SENSE model (Pruessmann et al., 1999)."""

import math
from typing import TYPE_CHECKING, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from pipeline.errors import BadRow
from pipeline.inverse.operators.base import Operator, Shape, Tensors

if TYPE_CHECKING:
    from numpy.random import Generator

_PLANE = (-2, -1)
_DRAWN_COILS, _DRAWN_ACCELERATION = 8, 4.0
_COIL_RADIUS = 1.5
"""Drawn coils lie on a circle of this many half sides around the image's centre."""
_FAINTEST = 1e-6
"""Where the coils' power is below this fraction of its peak, they see nothing."""


class MulticoilMri(Operator):
    """Parallel MRI: each coil's centred k-space (2, coils, H, W), real part first, where the row samples it."""

    kind: Literal["multicoil_mri"] = "multicoil_mri"
    unknown: Literal["real", "complex"] | None = Field(
        None, description="Whether the image has one channel or two. By default x_shape says, or else it is real."
    )
    coils: int | None = Field(None, ge=1, le=128, description="degrade simulates so many coils. By default 8.")
    acceleration: float | None = Field(
        None, ge=1, le=64, description="degrade samples one column of k-space in this many. By default 4."
    )

    columns: ClassVar[tuple[str, ...]] = ("sensitivities", "sampling")
    complex_columns: ClassVar[tuple[str, ...]] = ("y", "sensitivities")
    y_axes: ClassVar[int] = 4

    def __call__(self, x: Tensor, tensors: Tensors) -> Tensor:
        channels = {"real": (1,), "complex": (2,), None: (1, 2)}[self.unknown]
        if x.shape[1] not in channels:
            raise BadRow(
                f"x_shape is {list(x.shape[1:])}, but {self.kind} needs {' or '.join(map(str, channels))} channels "
                "here. A real image has one, and a complex image has two."
            )
        image = torch.complex(x[:, :1], x[:, 1:]) if x.shape[1] == 2 else x
        k = torch.fft.fft2(torch.fft.ifftshift(image * _sensitivities(tensors, x), _PLANE), norm="ortho")
        y = torch.view_as_real(torch.fft.fftshift(k, _PLANE)).movedim(4, 1)
        return y * self.observed(y, tensors)

    def observed(self, y: Tensor, tensors: Tensors) -> Tensor:
        if "sampling" not in tensors:
            raise BadRow(f"{self.kind} needs a sampling, and there is none. Supply one, true where y is measured.")
        sampling, (height, width) = tensors["sampling"], y.shape[-2:]
        if tuple(sampling.shape[1:]) not in ((height, width), (width,), (1, width), (height, 1)):
            raise BadRow(
                f"sampling_shape is {list(sampling.shape[1:])}. It must be {[height, width]}, "
                f"or {[width]} for whole columns of k-space, or {[height, 1]} for whole rows."
            )
        return sampling.reshape(len(sampling), 1, 1, -1, sampling.shape[-1]).to(y)

    def plain_reconstruction(self, y: Tensor, x_shape: Shape, tensors: Tensors) -> Tensor:
        """The zero-filled coil images, combined by their sensitivities (Roemer et al., 1990)."""
        power = _sensitivities(tensors, y).abs().square().sum(dim=1, keepdim=True)
        return self.adjoint(y, x_shape, tensors) / power.maximum(_FAINTEST * power.amax(dim=_PLANE, keepdim=True))

    def transfer(self, tensors: Tensors, like: Tensor) -> Tensor:
        """The diagonal of AᴴA in k-space: the sampling, blurred by the coils' spectra (Koolstra et al., 2019)."""
        height, width = like.shape[2:]
        spectra = torch.fft.fft2(_sensitivities(tensors, like), norm="forward").abs().square().sum(dim=1, keepdim=True)
        sampling = torch.fft.ifftshift(self.observed(like, tensors)[:, 0].expand(-1, 1, height, width), _PLANE)
        diagonal = torch.fft.ifft2(torch.fft.fft2(sampling) * torch.fft.fft2(spectra).conj()).real.clamp_min(0)
        # The DCT's coefficient j holds j / 2 cycles, of either sign.
        for axis, side in ((2, height), (3, width)):
            halves = torch.arange(side, device=like.device)
            nearest = halves // 2, (halves + 1) // 2
            parts = [diagonal.index_select(axis, sign * each % side) for each in nearest for sign in (1, -1)]
            diagonal = torch.stack(parts).mean(dim=0)
        return diagonal

    def check(self, tensors: Tensors) -> None:
        sampling = tensors["sampling"]
        if ((sampling != 0) & (sampling != 1)).any():
            raise BadRow("sampling holds values other than true and false, or 1 and 0. True is measured.")
        if not sampling.any():
            raise BadRow("sampling is false everywhere, so nothing is measured. True marks what is measured.")
        if not tensors["sensitivities"].any():
            raise BadRow("sensitivities are all zero, so nothing is measured. Give each coil's map.")

    def linear(self) -> bool:
        return True

    def unknown_shape(self, y_shape: Shape) -> Shape:
        if len(y_shape) != 4 or y_shape[0] != 2:
            raise BadRow(
                f"y_shape is {list(y_shape)}, but {self.kind} makes [2, coils, height, width], real part first."
            )
        return 2 if self.unknown == "complex" else 1, *y_shape[2:]

    def draw(self, x_shape: Shape, given: Tensors, generator: "Generator") -> dict[str, Tensor]:
        width = x_shape[-1]
        count = max(round(width / (self.acceleration or _DRAWN_ACCELERATION)), 1)
        # As in fastMRI, about a third of the columns are the central ones, and the others are random.
        central = (torch.arange(width) - width // 2).abs() <= count // 6
        order = (torch.from_numpy(generator.random(width)) + central).argsort(descending=True)
        sampling = torch.zeros(width).index_fill(0, order[:count], 1)
        return {"sensitivities": _birdcage(self.coils or _DRAWN_COILS, x_shape[1:]), "sampling": sampling, **given}

    def stored(self) -> Operator:
        return self.model_copy(update={"coils": None, "acceleration": None})


def _sensitivities(tensors: Tensors, like: Tensor) -> Tensor:
    """(B, coils, H, W), complex unless the row gives real ones."""
    if "sensitivities" not in tensors:
        raise BadRow("multicoil_mri needs sensitivities, and there are none. Supply a map for each coil.")
    maps = tensors["sensitivities"].to(like)
    if maps.shape[-2:] != like.shape[-2:] or not (maps.ndim == 4 or (maps.ndim == 5 and maps.shape[1] == 2)):
        raise BadRow(
            f"sensitivities_shape is {list(maps.shape[1:])}. It must be [2, coils, {like.shape[-2]}, "
            f"{like.shape[-1]}], real part first, or for real maps that without the 2."
        )
    return maps if maps.ndim == 4 else torch.complex(maps[:, 0], maps[:, 1])


def _birdcage(coils: int, size: Shape) -> Tensor:
    """(2, coils, H, W): the fields of straight wires around the image, with a total power of 1 at every pixel."""
    down, across = ((2 * torch.arange(side) - side) / side for side in size)
    turns = torch.polar(torch.ones(coils), 2 * math.pi * torch.arange(coils) / coils)[:, None, None]
    fields = turns / (across + 1j * down[:, None] - _COIL_RADIUS * turns)
    return torch.view_as_real(fields / fields.abs().square().sum(dim=0).sqrt()).movedim(3, 0).contiguous()
