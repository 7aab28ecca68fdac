"""Several operators, one after another."""

from collections.abc import Mapping
from itertools import accumulate
from operator import mul
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from pydantic import Field, field_validator, model_validator
from torch import Tensor
from torch.nn import functional

from pipeline.errors import BadRow
from pipeline.inverse.operators.base import AnyOperator, Operator, Shape, Tensors

if TYPE_CHECKING:
    from numpy.random import Generator

_LONGEST = 8


class Chain(Operator):
    """The operators in order, the first applied to x. Noise comes after the last."""

    kind: Literal["chain"] = "chain"
    operators: tuple[AnyOperator, ...] = Field(
        description=f"Up to {_LONGEST} operators, applied in order: [{{kind: blur, sigma: 1}}, {{kind: downsample}}]."
    )

    @field_validator("operators", mode="before")
    @classmethod
    def _is_short_and_flat(cls, operators: Any) -> Any:
        """Checked before any member is parsed, so that neither length nor depth costs time."""
        if not isinstance(operators, list | tuple):
            raise ValueError(f"it is {operators!r:.80}, but must be a list, such as [greyscale, {{kind: downsample}}]")
        if not 1 <= len(operators) <= _LONGEST:
            raise ValueError(f"it has {len(operators):,} operators, but a chain takes 1 to {_LONGEST}")
        for each in operators:
            kind = each.get("kind") if isinstance(each, Mapping) else getattr(each, "kind", each)
            if isinstance(kind, str) and kind.strip().lower() == "chain":
                raise ValueError("a chain cannot hold a chain. List the inner one's operators in its place")
        return operators

    @model_validator(mode="after")
    def _is_unambiguous(self) -> Self:
        for column in self.needs():
            users = [each.kind for each in self.operators if column in each.needs()]
            if len(users) > 1:
                raise ValueError(
                    f"{' and '.join(users)} each need a {column}, but a row has only one. Keep one of them"
                )
        # Each one multiplies the memory that a row takes.
        if sum(each.kind == "fourier_magnitude" for each in self.operators) > 1:
            raise ValueError("a chain takes fourier_magnitude only once. Keep one of them")
        return self

    def __call__(self, x: Tensor, tensors: Tensors) -> Tensor:
        for operator in self.operators:
            x = operator(_image(x, operator), tensors)
        return x

    def simulate(self, x: Tensor, tensors: Tensors) -> Tensor:
        for operator in self.operators:
            x = operator.simulate(_image(x, operator), tensors)
        return x

    def needs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(column for operator in self.operators for column in operator.needs()))

    def check(self, tensors: Tensors) -> None:
        for operator in self.operators:
            operator.check(tensors)

    def linear(self) -> bool | None:
        answers = {operator.linear() for operator in self.operators}
        return False if False in answers else None if None in answers else True

    def unknown_shape(self, y_shape: Shape) -> Shape:
        for operator in reversed(self.operators):
            y_shape = operator.unknown_shape(y_shape)
        return y_shape

    def observed(self, y: Tensor, tensors: Tensors) -> Tensor | None:
        """The holes that reach y. Those that a later operator mixes with their neighbours are zeros, and measured."""
        total, mixed_channels = None, False
        for operator in reversed(self.operators):
            # A plugin's mask may differ by channel, so it no longer applies once the channels are mixed.
            if mixed_channels and not operator.pixelwise:
                break
            seen = operator.observed(y, tensors)
            if seen is not None:
                total = seen if total is None else total * seen
            if not operator.pixelwise:
                break
            mixed_channels |= operator.mixes_channels
        return total

    def copies_pixels(self) -> bool:
        return all(operator.copies_pixels() for operator in self.operators)

    def transfer(self, tensors: Tensors, like: Tensor) -> Tensor | None:
        """The product of the members' own. Shrinking keeps each DCT frequency at its index."""
        total, x, holes = like.new_ones(1, 1, *like.shape[2:]), like, False
        for operator in self.operators:
            own = operator.transfer(tensors, x)
            # Holes that are mixed with their neighbours spread each frequency over all the others.
            if own is None or (holes and not operator.pixelwise) or operator.has_plain_reconstruction():
                return None
            own = own.expand(-1, -1, *x.shape[2:])
            total = total * functional.pad(own, (0, like.shape[3] - x.shape[3], 0, like.shape[2] - x.shape[2]))
            x = operator(x, tensors)
            holes |= operator.observed(x, tensors) is not None
        return total

    def reach(self, tensors: Tensors) -> int | None:
        reaches = [operator.reach(tensors) for operator in self.operators]
        if None in reaches:
            return None
        return sum((reach or 0) * spacing for reach, spacing in zip(reaches, self._spacings(), strict=True))

    def frequency_response(self, tensors: Tensors, down: Tensor, across: Tensor) -> Tensor | None:
        if self.reach(tensors) is None:
            return None
        total = down.new_ones(())
        for operator, spacing in zip(self.operators, self._spacings(), strict=True):
            if (own := operator.frequency_response(tensors, spacing * down, spacing * across)) is None:
                return None
            total = total * own
        return total

    def _spacings(self) -> list[int]:
        """How many pixels of x lie between two pixels of each member's input."""
        factors = (operator.unknown_shape((1, 1, 1))[1] for operator in self.operators[:-1])
        return list(accumulate(factors, mul, initial=1))

    def runs(self) -> int:
        return max(operator.runs() for operator in self.operators)

    def draw(self, x_shape: Shape, given: Tensors, generator: "Generator") -> dict[str, Tensor]:
        tensors, x = dict(given), torch.zeros(1, *x_shape)
        for operator in self.operators:
            # Each draws for the shape that reaches it: a mask after downsampling is small.
            tensors |= operator.draw(tuple(_image(x, operator).shape[1:]), tensors, generator)
            x = operator(x, {column: tensor[None] for column, tensor in tensors.items()})
        return tensors

    def stored(self) -> Operator:
        return Chain(operators=tuple(operator.stored() for operator in self.operators))


def _image(x: Tensor, operator: Operator) -> Tensor:
    if x.ndim != 4:
        raise BadRow(
            f"{operator.kind} takes [channels, height, width], but the chain hands it {list(x.shape[1:])}. "
            "Put the operator that makes this shape last."
        )
    return x
