"""The argument `calibration` of `reconstruct`: examples with a truth, or what an earlier call made of some."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pipeline.errors import BadRow, Refused
from pipeline.inverse.calibration import Calibration
from pipeline.inverse.operators.base import Shape
from pipeline.reconstruction import arrays


@dataclass(frozen=True)
class BoundCalibration:
    """A calibration, with the arguments that it holds for."""

    calibration: Calibration
    arguments: Mapping[str, Any] = field(repr=False)

    def record(self) -> list[dict[str, Any]]:
        """As in a job's summary.json."""
        return self.calibration.record()

    def check(self, arguments: Mapping[str, Any]) -> None:
        for name, value in arguments.items():
            if value != self.arguments[name]:
                raise Refused(
                    f"calibration was made with another value of {name}. Give the same, or calibrate again with "
                    "calibration=(y, truth)."
                )


class Examples(NamedTuple):
    """A batch of measurements with their truths."""

    y: Any
    truth: Any
    tensors: Any

    @classmethod
    def of(cls, given: Any, tensors: Any) -> "Examples":
        """`tensors` are those of the call, which serve the examples too if they serve all of its rows."""
        if not isinstance(given, tuple | list) or len(given) not in (2, 3):
            raise Refused(
                "calibration must be (y, truth) or (y, truth, tensors), with a batch of measurements and their true "
                "images, or the calibration of an earlier result."
            )
        if len(given) == 2 and isinstance(tensors, list | tuple):
            raise Refused("tensors has an entry for each row, so calibration needs its own: give (y, truth, tensors).")
        return cls(given[0], given[1], given[2] if len(given) == 3 else tensors)

    def truths(self, count: int, shape: Shape) -> np.ndarray:
        """(count, C, H, W)."""
        if self.truth is None:
            raise BadRow("truth is None. Give the true image of each measurement.")
        truth = arrays.measurement(self.truth, "truth").cpu().numpy()
        if truth.shape not in [(count, *shape), *[(count, *shape[1:])] * (shape[0] == 1)]:
            raise BadRow(f"truth has the shape {list(truth.shape)}, but the unknowns have {[count, *shape]}.")
        if not np.isfinite(truth).all():
            raise BadRow("truth holds values that are not finite.")
        return truth.reshape(count, *shape)


@contextmanager
def naming_calibration() -> Iterator[None]:
    try:
        yield
    except (BadRow, Refused) as error:
        if str(error).startswith("calibration"):
            raise
        raise type(error)(f"calibration: {error}") from None
