"""What all solvers share."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from pipeline.diffusion.denoiser import Denoiser
from pipeline.diffusion.randomness import NoiseSource
from pipeline.diffusion.samplers.base import OnProgress
from pipeline.diffusion.sde import Process
from pipeline.errors import Refused
from pipeline.inverse.plan import Details, Plan, PriorFacts, Stage, StageContext
from pipeline.inverse.problem import Problem
from pipeline.inverse.spectrum import Spectrum
from pipeline.settings import Extensible, Settings


class _Effort(Settings):
    """As a base of `Solver`, it keeps these keys before `kind`, which is their order in stored records."""

    steps: int
    runs: int | None = Field(
        None,
        ge=1,
        le=1000,
        description="Solve each row this often and keep the best fit. By default the operator says.",
    )


class Solver(Extensible, _Effort):
    """Subclass this with a `kind`, a default for `steps`, and a `restore`."""

    kinds: ClassVar[dict[str, Any]] = {}
    allows_variants: ClassVar[bool] = True

    @abstractmethod
    def restore(
        self,
        denoiser: Denoiser,
        sde: Process,
        problem: Problem,
        noise: NoiseSource = torch.randn_like,
        on_progress: OnProgress = lambda fraction: None,
        spectrum: Spectrum | None = None,
    ) -> Tensor:
        """One run: images (B, C, H, W) on [0, 1]. `spectrum` is that of the denoiser's training images, if known."""

    def draw(
        self,
        denoiser: Denoiser,
        sde: Process,
        problem: Problem,
        noise: NoiseSource = torch.randn_like,
        on_progress: OnProgress = lambda fraction: None,
        spectrum: Spectrum | None = None,
    ) -> Tensor:
        """One of several runs whose spread matters. It is `restore`, unless that aims at a low error instead."""
        return self.restore(denoiser, sde, problem, noise, on_progress, spectrum)

    def is_local(self) -> bool:
        """Whether solving windows of an image gives nearly what solving the whole would."""
        return False

    def plans(self, problem: Problem, prior: PriorFacts, draws: bool = False) -> list[Plan]:
        """A plan for each row. Rows with equal plans are solved together. By default it is the whole solver."""
        return [Plan((_WholeSolver(self, draws),), self.settings_used())] * len(problem.y)

    def settings_used(self) -> Details:
        settings = self.model_dump(mode="json")
        return settings | {"method": settings["kind"]}


@dataclass(frozen=True)
class _WholeSolver(Stage):
    name: ClassVar[str] = "solver"
    solver: Solver
    draws: bool

    def __call__(self, context: StageContext, x: Tensor) -> Tensor:
        method = self.solver.draw if self.draws else self.solver.restore
        problem, prior = context.problem, context.prior
        images = method(context.denoiser, prior.sde, problem, context.noise, context.on_step, prior.spectrum)
        # Broadcasting would hide a missing axis or channel.
        if not isinstance(images, Tensor) or images.shape != (len(problem.y), *problem.x_shape):
            gave = list(images.shape) if isinstance(images, Tensor) else f"a {type(images).__name__}"
            raise Refused(
                f'the solver "{self.solver.kind}" returns {gave}, but the unknowns have the shape '
                f"{[len(problem.y), *problem.x_shape]}. Return a tensor like problem.blank()."
            )
        return images.to(problem.y.dtype)

    def cost(self) -> int:
        return 1

    def record(self) -> Details:
        return {"name": self.solver.model_dump()["kind"]}
