"""What all solvers share."""

from abc import abstractmethod
from typing import ClassVar, Self

import torch
from pydantic import Field, JsonValue
from torch import Tensor

from pipeline.diffusion.denoiser import Denoiser
from pipeline.diffusion.randomness import NoiseSource
from pipeline.diffusion.samplers.base import OnProgress
from pipeline.diffusion.sde import Process
from pipeline.inverse.problem import Problem
from pipeline.inverse.spectrum import Spectrum
from pipeline.networks.prior import Prior
from pipeline.settings import Settings

Details = dict[str, JsonValue]


class Solver(Settings):
    by_linearity: ClassVar[bool] = False
    """Whether one method serves a whole batch, chosen by `Problem.linearity`. Such rows must be kept apart."""

    steps: int
    runs: int | None = Field(
        None,
        ge=1,
        le=1000,
        description="Solve each row this often and keep the best fit. By default the operator says.",
    )

    def suited_to(self, prior: Prior) -> Self:
        """A copy in which the settings that depend on the prior have their values."""
        return self

    @abstractmethod
    def restore(
        self,
        denoiser: Denoiser,
        sde: Process,
        problem: Problem,
        noise: NoiseSource = torch.randn_like,
        on_progress: OnProgress = lambda share: None,
        spectrum: Spectrum | None = None,
    ) -> Tensor:
        """One run: images (B, C, H, W) on [0, 1]. `spectrum` is that of the denoiser's training images, if known."""

    def draw(
        self,
        denoiser: Denoiser,
        sde: Process,
        problem: Problem,
        noise: NoiseSource = torch.randn_like,
        on_progress: OnProgress = lambda share: None,
        spectrum: Spectrum | None = None,
    ) -> Tensor:
        """One of several runs whose spread matters. It is `restore`, unless that aims at a low error instead."""
        return self.restore(denoiser, sde, problem, noise, on_progress, spectrum)

    def details(self, problem: Problem, sde: Process, spectrum: Spectrum | None, drawn: bool = False) -> Details:
        """The method and the settings that `restore`, or else `draw`, uses for this problem."""
        return self.model_dump(mode="json") | {"method": self.model_dump()["kind"]}
