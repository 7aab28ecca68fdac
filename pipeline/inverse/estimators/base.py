"""The contract of an estimator."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.inverse.noise import Noise
from pipeline.inverse.operators.base import Operator, Tensors

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Damage:
    """What is known of one picture's damage: what the user stated, and what estimators have added so far."""

    operator: Operator | None
    """None if nothing is known of it. It need not name the mask, which then acts last."""
    tensors: Tensors
    """The operator's own, such as `mask` and `kernel`, for one row and on the CPU."""
    noise: Noise | None
    device: torch.device = _CPU
    """Where estimators compute."""
    white: int | None = None
    """The sample that stands for 1, for `to_floats`, where the picture uses fewer bits than it is stored in."""


class Estimate(NamedTuple):
    damage: Damage
    confidence: float
    """From 0 to 1: how sure the estimator is that what it found is damage, and not part of the picture."""


Estimator = Callable[[Tensor, Damage], Estimate | None]
"""An estimator takes a CPU image (C, H, W) in its own depth, which may be far too large to hold as floats. It moves the
parts that it needs to the device, through `to_floats`. It returns None where its kind of damage is already stated."""
