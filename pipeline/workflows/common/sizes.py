"""The key `size`: one number for a square, or height and width."""

from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from pipeline.networks.prior import MAX_SIZE

MAX_TRAINED_SIZE = 2048
_ONE_OR_TWO: TypeAdapter[int | tuple[int, int]] = TypeAdapter(int | tuple[int, int])


def plain(size: int | tuple[int, int]) -> int | tuple[int, int]:
    """A square has one spelling, so that it names one run and one output."""
    return size[0] if isinstance(size, tuple) and size[0] == size[1] else size


def _between(least: int, most: int, value: Any) -> int | tuple[int, int]:
    fault = f"it is {value!s:.80}, but must be a side from {least} to {most:,}, or height and width, such as [16,24]"
    try:
        size = _ONE_OR_TWO.validate_python(value)
    except ValidationError:
        raise ValueError(fault) from None
    if not all(least <= side <= most for side in (size if isinstance(size, tuple) else (size,))):
        raise ValueError(fault)
    return plain(size)


Size = Annotated[int | tuple[int, int], BeforeValidator(partial(_between, 1, MAX_SIZE))]
TrainedSize = Annotated[int | tuple[int, int], BeforeValidator(partial(_between, 1, MAX_TRAINED_SIZE))]
ScoredSize = Annotated[int | tuple[int, int], BeforeValidator(partial(_between, 3, MAX_TRAINED_SIZE))]
