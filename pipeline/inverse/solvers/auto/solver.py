"""The settings of the default solver."""

from dataclasses import replace
from typing import Literal

import torch
from pydantic import Field, PrivateAttr
from torch import Tensor

from pipeline.diffusion.denoiser import Denoiser
from pipeline.diffusion.noise_profile import NoiseMix
from pipeline.diffusion.randomness import NoiseSource
from pipeline.diffusion.samplers.base import OnProgress
from pipeline.diffusion.sde import Process
from pipeline.inverse.channels import GreyAsColour
from pipeline.inverse.plan import Plan, PriorFacts, StageContext, execute
from pipeline.inverse.problem import Problem
from pipeline.inverse.solvers.auto.plan import Planner, RowFacts, row_facts
from pipeline.inverse.solvers.base import Solver
from pipeline.inverse.spectrum import Spectrum
from pipeline.inverse.tiling import Tiled


class Auto(Solver):
    """Spectral conditioning: denoise, condition on y, add less noise. It chooses its own settings."""

    kind: Literal["auto"] = "auto"
    steps: int = Field(
        10,
        ge=1,
        le=10_000,
        description="How many noise levels. More take longer. With samples, three times as many are visited.",
    )
    sharpen: bool | None = Field(
        None, description="Have the prior add fine detail, in about twice the time. By default, if it is a large one."
    )
    passes: int | None = Field(
        None,
        ge=1,
        le=64,
        description="For plain denoising: how many flipped and shifted copies to denoise and average. "
        "By default 2 for grain or with a prior of patches, else 1.",
    )

    _prior: PriorFacts | None = PrivateAttr(None)

    def is_local(self) -> bool:
        """A subclass's own methods may need the whole image."""
        return (type(self).restore, type(self).draw) == (Auto.restore, Auto.draw)

    def plans(self, problem: Problem, prior: PriorFacts, draws: bool = False) -> list[Plan]:
        planner = self._planner(prior)
        plans = [planner.plan(row, draws) for row in row_facts(problem, draws)]
        if self.is_local():
            return plans
        # A subclass's own method is called, for each group of rows that `auto` would solve alike.
        informed = self.model_copy()
        informed._prior = prior
        stages = Solver.plans(informed, problem, prior, draws)[0].stages
        return [Plan(stages, plan.record()) for plan in plans]

    def restore(
        self,
        denoiser: Denoiser,
        sde: Process,
        problem: Problem,
        noise: NoiseSource = torch.randn_like,
        on_progress: OnProgress = lambda fraction: None,
        spectrum: Spectrum | None = None,
    ) -> Tensor:
        return self._execute(
            StageContext(problem, denoiser, PriorFacts(sde, spectrum), lambda _: noise), on_progress, False
        )

    def draw(
        self,
        denoiser: Denoiser,
        sde: Process,
        problem: Problem,
        noise: NoiseSource = torch.randn_like,
        on_progress: OnProgress = lambda fraction: None,
        spectrum: Spectrum | None = None,
    ) -> Tensor:
        return self._execute(
            StageContext(problem, denoiser, PriorFacts(sde, spectrum), lambda _: noise), on_progress, True
        )

    def _planner(self, prior: PriorFacts) -> Planner:
        return Planner(prior, self.steps, self.sharpen, self.passes, self.settings_used())

    @torch.no_grad()
    def _execute(self, context: StageContext, on_progress: OnProgress, draws: bool) -> Tensor:
        """One plan serves the whole batch here, since one source of noise cannot be divided between rows."""
        row = max(row_facts(context.problem, draws), key=RowFacts.generality)
        prior = self._prior or context.prior
        if not isinstance(context.denoiser, Tiled | GreyAsColour):
            # A subclass has wrapped the denoiser, and need not pass a profile on.
            prior = replace(prior, noise=NoiseMix())
        plan = self._planner(prior).plan(row, draws)
        return execute(plan.stages, context, on_progress)
