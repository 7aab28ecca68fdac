"""A Python function as an operator. It has no registered kind, so no job's settings and no stored row can name it."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Self

import torch
from pydantic import Field
from torch import Tensor

from pipeline.errors import BadRow
from pipeline.inverse.operators.base import Operator, Tensors

_CONTRACT = "It must map a tensor of images [batch, channels, height, width] to a real tensor [batch, …]"


class Function(Operator):
    function: Callable[[Tensor], Tensor] = Field(exclude=True)
    dtype: Any = Field(torch.float32, exclude=True)
    """The type in which the function takes its images."""

    def __call__(self, x: Tensor, tensors: Tensors) -> Tensor:
        # Networks leave images channels-last, which `view` refuses. A copy also lets the function work in place.
        return self.function(x.to(self.dtype, memory_format=torch.contiguous_format, copy=True)).to(x.dtype)

    @classmethod
    def tried(
        cls, function: Callable[[Tensor], Tensor], images: Tensor, other_type: torch.dtype, flat: bool = False
    ) -> Self:
        """The operator, once it has kept the contract on two images: as a batch, or failing that one by one.

        One by one, a `flat` image is given without its axis of channels.
        """
        try:
            return cls._in_any_type(function, images, other_type)
        except BadRow:
            with suppress(BadRow):
                return cls._in_any_type(partial(_one_by_one, function, flat), images, other_type)
            raise

    @classmethod
    def _in_any_type(cls, function: Callable[[Tensor], Tensor], images: Tensor, other_type: torch.dtype) -> Self:
        faults = []
        for dtype in dict.fromkeys((torch.float32, other_type, torch.float64)):
            x = images.to(dtype, copy=True).requires_grad_()
            try:
                with torch.enable_grad():
                    both = function(x.clone())
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                faults.append(error)
            else:
                _check(function, x, both)
                return cls(kind="function", function=function, dtype=dtype)
        raise BadRow(
            f"the operator fails on images of {list(images.shape)} ({type(faults[0]).__name__}: {faults[0]!s:.300}). "
            f"{_CONTRACT}, by torch's operations. If the unknown has another shape, give x_shape."
        ) from faults[0]


def _one_by_one(function: Callable[[Tensor], Tensor], flat: bool, images: Tensor) -> Tensor:
    # A function that works in place must not be given one of several views.
    return torch.stack([function((image[0] if flat else image).clone()) for image in images])


def _check(function: Callable[[Tensor], Tensor], x: Tensor, both: object) -> None:
    if not isinstance(both, Tensor):
        raise BadRow(f"the operator returns a {type(both).__name__}. {_CONTRACT}.")
    if both.is_complex():
        raise BadRow(
            "the operator returns complex values, but y is real. Give a complex y, or end with torch.view_as_real."
        )
    if both.shape[:1] != x.shape[:1]:
        raise BadRow(f"the operator makes {list(both.shape)} of images of {list(x.shape)}. {_CONTRACT}.")
    if not both.requires_grad or torch.autograd.grad(both, x, torch.ones_like(both), allow_unused=True)[0] is None:
        raise BadRow("the operator has no gradient. Compute it with torch, without NumPy, no_grad or detach.")
    try:
        first, alone = both.detach()[:1].float(), function(x.detach()[:1].clone()).float()
    except (RuntimeError, IndexError) as error:
        raise BadRow(f"the operator takes two images, but fails on one ({error!s:.300}). {_CONTRACT}.") from error
    tolerance = max(1e-3, 8 * torch.finfo(x.dtype).eps)
    if alone.shape != first.shape or (alone - first).norm() > tolerance * first.norm():
        raise BadRow(
            "the operator measures an image differently alone and in a batch. "
            "It must keep the images of a batch apart, and add no noise of its own."
        )
