"""The contract of a forward operator A, in y = A(x) + noise."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import torch
from pydantic import BeforeValidator, SerializeAsAny
from torch import Tensor

from pipeline.errors import BadRow
from pipeline.settings import Extensible

if TYPE_CHECKING:
    from numpy.random import Generator

MAX_PADDED_VALUES = 2**27
_DECLARATIONS = frozenset(
    {"pixelwise", "mixes_channels", "copies_pixels", "is_modulus", "transfer", "frequency_response", "reach"}
    | {"intensity_scale", "plain_reconstruction"}
)

Shape = tuple[int, ...]
Tensors = Mapping[str, Tensor]
"""The rows' own tensors by column name, as floats. They are batched, (B, …), unless a method says "one row"."""


class Operator(Extensible):
    """Subclass this with a `kind` and a `__call__`. The other methods have defaults.

    Raise `BadRow` for tensors or shapes that do not fit.
    """

    kinds: ClassVar[dict[str, Any]] = {}

    columns: ClassVar[tuple[str, ...]] = ()
    """The tensor columns that this kind may read."""

    complex_columns: ClassVar[tuple[str, ...]] = ()
    """Those of `y` and the columns whose first axis holds real and imaginary parts. In Python they may be complex."""

    y_axes: ClassVar[int] = 3
    """The most axes of one row's y. In Python, a y with more is a batch."""

    pixelwise: ClassVar[bool] = False
    """Whether each measured pixel depends on the same pixel of x alone, so that a hole before it stays a hole."""

    mixes_channels: ClassVar[bool] = True
    """Whether a measured channel may depend on other channels of x."""

    def __init_subclass__(cls, **options: Any) -> None:
        """A subclass that measures something else does not inherit what its parent declared of itself."""
        super().__init_subclass__(**options)
        if vars(cls).keys() & {"__call__", "observed"}:
            for name in _DECLARATIONS - vars(cls).keys():
                setattr(cls, name, getattr(Operator, name))

    @abstractmethod
    def __call__(self, x: Tensor, tensors: Tensors) -> Tensor:
        """A(x) for images (B, C, H, W) on [0, 1]: real, differentiable, row by row, and never reading to the host."""

    def needs(self) -> tuple[str, ...]:
        """The columns that a row must have for these settings."""
        return self.columns

    def check(self, tensors: Tensors) -> None:
        """Raise `BadRow` if the values of one row's tensors, on the CPU, cannot be used."""

    def linear(self) -> bool | None:
        """Whether A(ax + bz) = aA(x) + bA(z). None means that it is not known."""
        return None

    def copies_pixels(self) -> bool:
        """Whether y is the image itself but for whole missing pixels, so that a denoiser can take it."""
        return False

    def is_modulus(self) -> bool:
        """Whether y is the centred modulus of the zero-padded image's orthonormal FFT, which RAAR can invert."""
        return False

    def intensity_scale(self, x_shape: Shape) -> float | None:
        """The size in y of one unit of intensity, to which noise levels are compared. None has it measured."""
        return 1.0 if self.copies_pixels() or self.is_modulus() else None

    def plain_reconstruction(self, y: Tensor, x_shape: Shape, tensors: Tensors) -> Tensor:
        """Where y is no picture: the images (B, C, H, W) that the field's usual method makes of it, with no prior."""
        raise NotImplementedError

    def has_plain_reconstruction(self) -> bool:
        return type(self).plain_reconstruction is not Operator.plain_reconstruction

    def transfer(self, tensors: Tensors, like: Tensor) -> Tensor | None:
        """A's squared frequency response in the DCT of images `like`, as (B or 1, 1, H, W), or None if unknown.

        Masking and subsampling are left out. It only preconditions linear solves, so it may be approximate.
        """
        return None

    def frequency_response(self, tensors: Tensors, down: Tensor, across: Tensor) -> Tensor | None:
        """(B or 1, 1, len(down), len(across)), complex, at these cycles per pixel of x. None if A is no convolution.

        A may keep only every n-th pixel of the convolution, from the first. It must mirror the image at its edges,
        at least roughly, and have a `reach`.
        """
        return None

    def reach(self, tensors: Tensors) -> int | None:
        """How many pixels of x, each way, a measured value depends on. None means that there is no such bound.

        With a number, A is applied to windows of a large image, which start at multiples of 16 in y. The column `mask`
        is cut to the window, and other tensors are not.
        """
        return None

    def unknown_shape(self, y_shape: Shape) -> Shape:
        """The shape of x for one row that has no x_shape."""
        return y_shape

    def observed(self, y: Tensor, tensors: Tensors) -> Tensor | None:
        """1 where y was measured and 0 where it is to be ignored, broadcastable to y. None means all of it."""
        return None

    def runs(self) -> int:
        """How often to solve a row by default, keeping the best fit. More than one suits problems with false minima."""
        return 1

    def draw(self, x_shape: Shape, given: Tensors, generator: "Generator") -> dict[str, Tensor]:
        """For `degrade`, one row's tensors: those that came with the image, and the rest made up."""
        return dict(given)

    def stored(self) -> "Operator":
        """What `degrade` records in the row, once `draw` has made its tensors."""
        return self

    def simulate(self, x: Tensor, tensors: Tensors) -> Tensor:
        """For `degrade`, the real thing, where `__call__` is a differentiable stand-in for it."""
        return self(x, tensors)

    def adjoint(self, y: Tensor, x_shape: Shape, tensors: Tensors) -> Tensor:
        """Aᵀy, by autograd. For a nonlinear operator, the adjoint of its Jacobian at mid-grey."""
        with torch.enable_grad():
            x = y.new_full((len(y), *x_shape), 0.5).requires_grad_()
            return torch.autograd.grad(self(x, tensors), x, y)[0]


AnyOperator = Annotated[SerializeAsAny[Operator], BeforeValidator(Operator.parse)]


def plane(tensors: Tensors, column: str) -> Tensor:
    """A batched column of height × width, as (B, 1, height, width), so that it applies to every channel."""
    if column not in tensors:
        raise BadRow(f"the operator needs a {column}, and there is none. Supply one, or choose another operator.")
    shape = list(tensors[column].shape[1:])
    if len(shape) != 2 or 0 in shape:
        raise BadRow(f"{column}_shape is {shape}. It must be [height, width], each at least 1.")
    return tensors[column][:, None]


def check_padded(kind: str, shape: Shape) -> None:
    """Before one row is padded to this shape."""
    if math.prod(shape) > MAX_PADDED_VALUES:
        raise BadRow(
            f"{kind} would pad the image to {list(shape)}, and the limit is {MAX_PADDED_VALUES:,} values. "
            "Cut it into parts."
        )


def image_shape(y_shape: Shape) -> Shape:
    """For operators whose measurement is an image."""
    if len(y_shape) != 3:
        raise BadRow(f"y_shape is {list(y_shape)}, but this operator makes [channels, height, width].")
    return y_shape
