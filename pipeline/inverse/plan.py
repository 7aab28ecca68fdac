"""A plan is the list of stages that restores a row. Solvers make plans, and `solve` executes them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import ClassVar

from pydantic import JsonValue
from torch import Tensor

from pipeline.diffusion.denoiser import Denoiser
from pipeline.diffusion.noise_profile import NoiseMix
from pipeline.diffusion.randomness import NoiseSource, PositionNoise
from pipeline.diffusion.samplers.base import OnProgress
from pipeline.diffusion.sde import Process
from pipeline.inverse.problem import Problem
from pipeline.inverse.spectrum import Spectrum, dct, natural_spectrum, power_like

PLAN_VERSION = 5
"""Raise this when the same settings give another picture. Results that record no plan are of version 1."""

Details = dict[str, JsonValue]


@dataclass(frozen=True)
class PriorFacts:
    """What a plan may depend on in the prior. The defaults suit a bare denoiser."""

    sde: Process
    spectrum: Spectrum | None = None
    patches: bool = False
    parameters: int = 0
    noise: NoiseMix = NoiseMix()  # noqa: RUF009
    """What the denoiser can be told of, through a profile."""


@dataclass
class StageContext:
    """What the stages of one execution share. A stage may replace `problem` for those that follow it."""

    problem: Problem
    denoiser: Denoiser
    prior: PriorFacts
    new_noise: Callable[[str], NoiseSource]
    """Creates the rows' seeded source of noise for a named use: `restore` or `holes`."""
    on_step: Callable[[float], None] = lambda done: None
    """A stage reports how many of its steps are done."""

    @cached_property
    def noise(self) -> NoiseSource:
        return self.new_noise("restore")

    def coefficient_noise(self, like: Tensor) -> Tensor:
        """Noise for DCT coefficients. Where it is keyed by position, it has to be drawn for the pixels."""
        return dct(self.noise(like)) if isinstance(self.noise, PositionNoise) else self.noise(like)

    @cached_property
    def power(self) -> Tensor:
        """(C, H, W): the prior's variance of each DCT coefficient of the unknown, on [-1, 1]."""
        return power_like(self.prior.spectrum or natural_spectrum(self.problem.x_shape[0]), self.problem.blank())


@dataclass(frozen=True)
class Stage(ABC):
    """One method with its constants, which are the dataclass's fields."""

    name: ClassVar[str]

    @abstractmethod
    def __call__(self, context: StageContext, x: Tensor) -> Tensor:
        """The next estimate of the images, from the last one. Both are on [0, 1], and the first stage is given y."""

    def cost(self) -> int:
        """How many steps it reports as progress."""
        return 0

    def record(self) -> Details:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {"name": self.name} | {
            key: [each.record() for each in value] if isinstance(value, tuple) else value
            for key, value in values.items()
        }


@dataclass(frozen=True)
class Annealed(Stage):
    """A stage that takes one step at each of a falling sequence of sigmas, spaced as by Karras et al."""

    steps: int
    first_sigma: float
    last_sigma: float

    def cost(self) -> int:
        return self.steps

    def sigmas(self, context: StageContext) -> list[float]:
        return context.prior.sde.power_levels(self.steps, self.last_sigma, self.first_sigma)


@dataclass(frozen=True)
class Nested(Stage):
    """A stage that runs other stages on a problem of its own making."""

    stages: tuple[Stage, ...]

    def cost(self) -> int:
        return sum(stage.cost() for stage in self.stages)

    def execute(self, context: StageContext, problem: Problem) -> Tensor:
        """Execute the stages with their noise started afresh."""
        own = replace(context, problem=problem)
        return execute(self.stages, own, lambda fraction: context.on_step(self.cost() * fraction))


@dataclass(frozen=True)
class Plan:
    stages: tuple[Stage, ...]
    settings: Details
    """The solver's settings as they were used, with the name of the method."""

    def record(self) -> Details:
        """What a result's `details.solver` holds."""
        return self.settings | {"plan": {"version": PLAN_VERSION, "stages": [each.record() for each in self.stages]}}


def execute(stages: Sequence[Stage], context: StageContext, on_progress: OnProgress) -> Tensor:
    """The images on [0, 1] after every stage in turn. With no stages, they are y itself."""
    x, before, total = context.problem.y, 0, max(1, sum(stage.cost() for stage in stages))
    context.on_step = lambda done: on_progress((before + done) / total)
    for stage in stages:
        x = stage(context, x)
        before += stage.cost()
    return x
