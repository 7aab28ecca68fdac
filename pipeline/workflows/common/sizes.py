"""The key `size`: one number for a square, or height and width."""

from typing import Annotated

from pydantic import AfterValidator, Field

from pipeline.networks.prior import Side


def plain(size: int | tuple[int, int]) -> int | tuple[int, int]:
    """A square has one spelling, so that it names one run and one output."""
    return size[0] if isinstance(size, tuple) and size[0] == size[1] else size


_TrainedSide = Annotated[int, Field(ge=1, le=2048)]
_ScoredSide = Annotated[int, Field(ge=3, le=2048)]

Size = Annotated[Side | tuple[Side, Side], AfterValidator(plain)]
TrainedSize = Annotated[_TrainedSide | tuple[_TrainedSide, _TrainedSide], AfterValidator(plain)]
ScoredSize = Annotated[_ScoredSide | tuple[_ScoredSide, _ScoredSide], AfterValidator(plain)]
