"""The conditional reverse SDE (Song et al., section 5), with DPS's estimate of the likelihood's score."""

from typing import Literal

import torch
from pydantic import Field, TypeAdapter, field_validator
from torch import Tensor

from pipeline.diffusion.denoiser import Denoiser, to_unit_range
from pipeline.diffusion.guidance import AtEstimate, clipped, conditioned
from pipeline.diffusion.randomness import NoiseSource
from pipeline.diffusion.samplers import AnySampler, Sampler
from pipeline.diffusion.samplers.base import OnProgress, steps_field
from pipeline.diffusion.sde import Process
from pipeline.inverse.plan import Details
from pipeline.inverse.problem import Problem, like_rows
from pipeline.inverse.solvers.base import Solver
from pipeline.inverse.solvers.dps import KAPPA, negative_log_likelihood
from pipeline.inverse.spectrum import Spectrum
from pipeline.settings import kind_of, members

_SAMPLERS = [str(kind_of(member)) for member in members(AnySampler)]


class ConditionalSDE(Solver):
    """Any sampler, run on the prior's score plus the likelihood's."""

    kind: Literal["sde"] = "sde"
    steps: int = steps_field(250)
    sampler: str = Field("ancestral", description=f"One of: {', '.join(_SAMPLERS)}.")

    @field_validator("sampler")
    @classmethod
    def _is_known(cls, kind: str) -> str:
        if kind.lower() not in _SAMPLERS:
            raise ValueError(f'"{kind}" is unknown. Choose from: {", ".join(_SAMPLERS)}')
        return kind.lower()

    @property
    def _kappa(self) -> float:
        """Limit kappa to steps / 16: a step removes about 16 / steps of sigma², so more would overshoot."""
        return min(KAPPA, max(1.0, self.steps / 16))

    def settings_used(self) -> Details:
        return super().settings_used() | {"kappa": self._kappa}

    def restore(
        self,
        denoiser: Denoiser,
        sde: Process,
        problem: Problem,
        noise: NoiseSource = torch.randn_like,
        on_progress: OnProgress = lambda fraction: None,
        spectrum: Spectrum | None = None,
    ) -> Tensor:
        def posterior(noisy: Tensor, sigma: Tensor, label: Tensor | None = None) -> Tensor:
            uncertainty = like_rows(sigma, problem.y) ** 2 / self._kappa
            likelihood = AtEstimate(lambda x0: -negative_log_likelihood(problem, x0, uncertainty).flatten())
            return conditioned(clipped(denoiser), likelihood)(noisy, sigma)

        sampler: Sampler = TypeAdapter(AnySampler).validate_python({"kind": self.sampler, "steps": self.steps})
        return to_unit_range(sampler.sample(posterior, sde, problem.blank(), noise, on_progress))
