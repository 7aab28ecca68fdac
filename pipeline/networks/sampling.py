"""Drawing images from a prior, for the `sample` job and for `Prior.sample`."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Annotated

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from pipeline.diffusion.denoiser import Denoiser, to_unit_range
from pipeline.diffusion.guidance import Likelihood, clipped, conditioned, labelled
from pipeline.diffusion.randomness import RowNoise
from pipeline.diffusion.samplers import Adaptive, AnySampler, Sampler
from pipeline.diffusion.samplers.base import OnProgress
from pipeline.errors import Refused
from pipeline.networks.acceleration.borrowing import Precision, in_batches, optimised_copy, worker_modes
from pipeline.networks.prior import Prior, Side
from pipeline.settings import Settings


@dataclass(frozen=True)
class Drawing:
    """All that a sample depends on, besides the prior and its id."""

    sampler: Sampler
    size: tuple[int, int]
    class_index: int | None
    guidance: float
    seed: int
    likelihood: Likelihood | None = None
    clip: bool = True

    def __call__(
        self,
        prior: Prior,
        ids: Sequence[str | int],
        device: torch.device,
        on_progress: OnProgress = lambda fraction: None,
    ) -> Tensor:
        """Images (len(ids), C, H, W) on [0, 1]."""
        denoiser: Denoiser = prior
        label = None if self.class_index is None else torch.full((len(ids),), self.class_index, device=device)
        if label is not None and prior.card.classes:
            denoiser = labelled(denoiser, label, self.guidance)
        if self.likelihood is not None:
            denoiser = conditioned(denoiser, self.likelihood, label)
        denoiser = clipped(denoiser) if self.clip else denoiser
        like = torch.empty(len(ids), prior.card.channels, *self.size, device=device)
        noise = RowNoise(self.seed, ids, "sample")
        return to_unit_range(self.sampler.sample(denoiser, prior.card.sde, like, noise, on_progress))


class SampleArguments(Settings):
    count: int = Field(ge=1, le=10**8)
    size: Annotated[
        tuple[Side, Side] | None, BeforeValidator(lambda size: (size, size) if isinstance(size, Integral) else size)
    ]
    label: str | None = Field(coerce_numbers_to_str=True)
    guidance: float = Field(ge=0, le=100)
    sampler: AnySampler
    seed: int = Field(ge=0, lt=2**63)
    precision: Precision


def sample_prior(prior: Prior, given: SampleArguments) -> Tensor:
    if given.guidance != 1 and given.label is None:
        raise Refused(f"guidance is {given.guidance}, which needs a label. Add one, or leave guidance out.")
    index = None if given.label is None else prior.class_index(given.label)
    size, device = given.size or prior.card.size, next(prior.parameters(), torch.empty(0)).device
    drawing = Drawing(given.sampler, size, index, given.guidance, given.seed)
    # The adaptive sampler would take rounding for its own error.
    exact = given.precision == "auto" and isinstance(given.sampler, Adaptive)
    with worker_modes(device):
        own = optimised_copy(prior, device, "fp32" if exact else given.precision)
        parts = in_batches(lambda ids: drawing(own, ids, device), range(given.count), size[0] * size[1], device)
        return prior.card.units.from_unit(torch.cat(list(parts))).contiguous()
