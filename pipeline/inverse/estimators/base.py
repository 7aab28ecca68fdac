"""The contract of an estimator."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import torch
from pydantic import BeforeValidator, SerializeAsAny
from torch import Tensor

from pipeline.inverse.noise import Noise
from pipeline.inverse.operators.base import Operator, Tensors
from pipeline.settings import Extensible

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Finding:
    """What an estimator saw in one picture, for the record and for the person who reviews it."""

    words: str
    """In an archivist's words, to follow "Found": "212 specks and hairs, on 0.3% of the picture"."""
    measures: Mapping[str, Any] = field(default_factory=dict)
    """The numbers behind the words, as JSON can hold them."""
    left: str | None = None
    """Why the damage is left as it is, to follow "because". None if it is repaired."""
    risk: str | None = None
    """Why its repair may lose detail, to follow "because"."""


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
    infrared: Tensor | None = None
    """(H, W) in its own depth and on the CPU: a film scanner's infrared channel, in which dust is dark."""
    findings: Mapping[str, Finding] = field(default_factory=dict)
    """By kind of damage."""
    jpeg_steps: Tensor | None = None
    """(2, 8, 8), on the CPU: the quantisation tables of the picture's JPEG, for brightness and for colour."""
    repairs_unsure: bool = False
    """Whether what may be a part of the picture is repaired too. The doubt is then the finding's `risk`."""

    def noting(self, kind: str, finding: Finding) -> Self:
        return replace(self, findings={**self.findings, kind: finding})


class Estimate(NamedTuple):
    """What an estimator returns: the damage that it was given, with its own finding added, and its confidence."""

    damage: Damage
    confidence: float
    """From 0 to 1: how sure the estimator is that what it found is damage, and not part of the picture."""


class Estimator(Extensible):
    """Subclass this with a `kind` and a `__call__`."""

    kinds: ClassVar[dict[str, Any]] = {}

    @abstractmethod
    def __call__(self, y: Tensor, damage: Damage) -> Estimate | None:
        """Look at one picture (C, H, W), as floats on [0, 1] on the CPU.

        Return None if nothing is found, or if this kind of damage is already stated.
        """


AnyEstimator = Annotated[SerializeAsAny[Estimator], BeforeValidator(Estimator.parse)]
