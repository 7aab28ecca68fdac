"""A batch of measurements y = A(x) + noise, and what every solver asks of it: on [0, 1], and row by row."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import torch
from torch import Tensor

from pipeline.diffusion.denoiser import per_row
from pipeline.diffusion.randomness import RowNoise
from pipeline.inverse.noise import Noise
from pipeline.inverse.operators.base import Operator, Shape, Tensors
from pipeline.inverse.operators.identity import Identity

NOISE_FLOOR = 1e-3
"""Less noise than this, over `Problem.scale`, counts as this much. It is about the error of rounding to 8 bits."""

Linearity = Literal["linear", "constant_jacobian", "nonlinear"]
"""An operator of constant Jacobian is linear but for an offset, or for rounding as JPEG's."""

_POWER_ITERATIONS = 12
_UNIT_SCALE = 1e-3
"""A measured scale this near to 1 is 1, but for rounding."""


def row_sum(values: Tensor) -> Tensor:
    """Each row's sum, with axes of length 1 in place of the summed ones."""
    return like_rows(values.reshape(len(values), -1).sum(dim=1), values)


def like_rows(numbers: Tensor, other: Tensor) -> Tensor:
    """One number a row, shaped to broadcast against `other`."""
    return numbers.reshape(-1, *[1] * (other.ndim - 1))


def row_norm(values: Tensor) -> Tensor:
    """Each row's L2 norm, kept above 0 so that division and gradients stay finite."""
    return row_sum(values.square()).clamp_min(1e-30).sqrt()


@dataclass(frozen=True)
class Problem:
    """A batch of measurements y = A(x) + noise, with their operator, their noise model and their own tensors."""

    y: Tensor
    """(B, …). Values that the operator does not observe are ignored, whatever they are."""
    operator: Operator
    noise: Noise
    tensors: Tensors
    x_shape: Shape
    """(C, H, W) of one row's unknown."""

    def predict(self, x: Tensor) -> Tensor:
        return self.operator(x, self.tensors)

    def blank(self) -> Tensor:
        """Zeros in the shape of the unknowns."""
        return self.y.new_zeros(len(self.y), *self.x_shape)

    def plain_reconstruction(self) -> Tensor:
        """See `Operator.plain_reconstruction`."""
        return self.operator.plain_reconstruction(self.seen(self.y), self.x_shape, self.tensors)

    def rows(self, chosen: list[int]) -> Self:
        return replace(self, y=self.y[chosen], tensors={name: value[chosen] for name, value in self.tensors.items()})

    def as_denoising(self, y: Tensor) -> "Problem":
        """The problem of removing this one's noise from the pictures `y`."""
        return Problem(y, Identity(), self.noise, {}, tuple(y.shape[1:]))

    @cached_property
    def transfer(self) -> Tensor | None:
        """See `Operator.transfer`."""
        return self.operator.transfer(self.tensors, self.blank())

    @cached_property
    def observed(self) -> Tensor:
        """Which values of y were measured, as booleans in its shape."""
        given = self.operator.observed(self.y, self.tensors)
        return torch.ones_like(self.y, dtype=torch.bool) if given is None else (given != 0).expand_as(self.y)

    def seen(self, values: Tensor) -> Tensor:
        """Values in the shape of y, and 0 where it is not observed. Multiplying would keep a NaN."""
        return torch.where(self.observed, values, 0)

    def mean(self, values: Tensor) -> Tensor:
        """Each row's mean over what is observed, or 0 if nothing is."""
        return row_sum(self.seen(values)) / row_sum(self.observed).clamp_min(1)

    def largest(self, values: Tensor) -> Tensor:
        """(B, 1, 1, 1): each row's largest of these positive values where y is observed, or 0 if nothing is."""
        return per_row(self.seen(values).reshape(len(self.y), -1).amax(dim=1))

    def misfit(self, x: Tensor) -> Tensor:
        return self.seen(self.y - self.predict(x))

    @cached_property
    def scale(self) -> Tensor:
        """The size in y of one unit of intensity, shaped to broadcast against y. It grows in proportion to A.

        Every threshold on noise or misfit is a multiple of it, so that the units of y do not matter. Unless the
        operator states it, it is the RMS measurement of a white image, or of a random one if that is larger.
        """
        if (stated := self.operator.intensity_scale(self.x_shape)) is not None:
            return like_rows(self.y.new_full((len(self.y),), stated), self.y)
        images = self.blank() + 1, torch.special.ndtr(self._probes()[0])
        scale = torch.fmax(*(self.mean(self.predict(x).detach().square()) for x in images)).sqrt()
        return torch.where(scale.isfinite() & (scale > 0) & ((scale - 1).abs() > _UNIT_SCALE), scale, 1)

    def variance(self, signal: Tensor) -> Tensor:
        """The variance of each measured value's noise, given the noise-free `signal`."""
        return self.noise.variance_like(self.seen(signal)).maximum((NOISE_FLOOR * self.scale).square())

    def residual(self, x: Tensor) -> Tensor:
        """(B,): the RMS misfit over the RMS noise level. The true image has about 1."""
        return (self.mean(self.misfit(x).square()) / self.mean(self.variance(self.y)).clamp_min(1e-30)).sqrt().flatten()

    @cached_property
    def operator_norm_sq(self) -> Tensor:
        """|A|², the largest eigenvalue of AᵀA by power iteration, shaped to broadcast against y.

        For a nonlinear operator, it is that of the Jacobian at a random image.
        """
        around, direction = self._probes()
        with torch.enable_grad():
            x = (0.01 + 0.98 * torch.special.ndtr(around)).requires_grad_()
            centre = self.seen(self.predict(x))
        # Most operators are strongest on flat images, which noise alone holds too little of.
        direction = direction + 1
        for _ in range(_POWER_ITERATIONS):
            # A difference stands in for A's derivative, which a plugin may offer in reverse mode only.
            unit = direction / row_norm(direction)
            length = 0.01 / unit.abs().amax(dim=(1, 2, 3), keepdim=True).clamp_min(1e-6)
            change = self.predict(x.detach() + length * unit) - centre.detach()
            # The norm squares |A|² again, which fp32 could not hold for a very large or small A.
            direction = torch.autograd.grad(centre, x, change / self.scale.square(), retain_graph=True)[0] / length
        return like_rows(row_norm(direction), self.y) * self.scale.square()

    def derivative(self, at: Tensor, along: Tensor) -> Tensor:
        """A's Jacobian, as autograd has it, times `along`."""
        keep = along.requires_grad and torch.is_grad_enabled()
        return torch.autograd.functional.jvp(self.predict, at, along, create_graph=keep, strict=True)[1]

    @cached_property
    def linearity(self) -> list[Linearity]:
        """Each row's linearity. An operator not declared linear is tested on random images, which waits for a GPU."""
        declared = self.operator.linear()
        if declared:
            return ["linear"] * len(self.y)
        first, second = self._probes()
        linear = constant = [False] * len(self.y)
        if declared is None:
            linear = self._agree(
                self.predict(2 * first - 3 * second), 2 * self.predict(first) - 3 * self.predict(second)
            )
        if not all(linear):
            try:
                constant = self._agree(self.derivative(first, second), self.derivative(-3 * second, second))
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:
                pass  # Autograd cannot go through this operator twice, so it counts as nonlinear.
        return [
            "linear" if yes else "constant_jacobian" if same else "nonlinear"
            for yes, same in zip(linear, constant, strict=True)
        ]

    def is_blind_to(self, change: Callable[[Tensor], Tensor]) -> Tensor:
        """(B,) booleans: whether a random image and its changed copy give the same measurement."""
        x = torch.special.ndtr(self._probes()[0])
        return self.y.new_tensor(self._agree(self.predict(x), self.predict(change(x))), dtype=torch.bool)

    def _agree(self, one: Tensor, other: Tensor) -> list[bool]:
        return (row_norm(self.seen(one - other)) <= 1e-4 * row_norm(self.seen(one))).flatten().tolist()

    def _probes(self) -> tuple[Tensor, Tensor]:
        """Two images of normal noise, the same for every row."""
        both = RowNoise(0, [0, 1], "probe")(self.y.new_empty(2, *self.x_shape))
        return both[0] + self.blank(), both[1] + self.blank()
