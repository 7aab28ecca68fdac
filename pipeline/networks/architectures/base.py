"""What every network, ours or foreign, has in common."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import torch.nn.functional as F
from pydantic import BeforeValidator, SerializeAsAny
from torch import Tensor, nn

from pipeline.diffusion.prediction import Prediction
from pipeline.diffusion.sde import Process
from pipeline.settings import Extensible


@dataclass(frozen=True)
class DataSpec:
    """What a network must know of its data and its process."""

    channels: int
    classes: int
    data_std: float
    sde: Process
    prediction: Prediction


class Architecture(Extensible):
    kinds: ClassVar[dict[str, Any]] = {}

    @abstractmethod
    def build(self, data_spec: DataSpec) -> nn.Module:
        """A module that is called like a denoiser, scales its own inputs, and returns its raw output.

        A network that learned its variance returns twice the channels; the second half is the mix, on [-1, 1].
        """

    def is_local(self) -> bool:
        """Whether a pixel depends on its surroundings only."""
        return False

    def takes_profile(self) -> bool:
        """Whether the module takes a `NoiseProfile` as a fourth argument."""
        return False


class CustomArchitecture(Architecture):
    """A plugin's network, which `train` takes as `network.kind`. Subclass this with a `kind` and a `build`."""


AnyArchitecture = Annotated[SerializeAsAny[Architecture], BeforeValidator(Architecture.parse)]


def pad_to_multiple(x: Tensor, multiple: int) -> Tensor:
    """Extend the bottom and the right. Mirrored pixels keep the noise white; a tiny image repeats its edge."""
    height, width = x.shape[2:]
    bottom, right = -height % multiple, -width % multiple
    if not bottom and not right:
        return x
    return F.pad(x, (0, right, 0, bottom), mode="reflect" if bottom < height and right < width else "replicate")


def pad_for_groups(x: Tensor, multiple: int, group_width: int) -> Tensor:
    """`pad_to_multiple`, but further if the coarsest level would have groups of one value, which GroupNorm refuses."""
    single = group_width == 1 and max(x.shape[2:]) <= multiple
    return pad_to_multiple(x, 2 * multiple if single else multiple)
