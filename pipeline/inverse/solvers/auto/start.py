"""Stages that make a first estimate without the network."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from pipeline.diffusion.denoiser import to_model_range, to_unit_range
from pipeline.inverse.plan import Stage, StageContext
from pipeline.inverse.solvers.conditioning import gaussian_posterior_mean
from pipeline.inverse.solvers.nonlinear import fista, linear_part
from pipeline.inverse.spectrum import bounded


@dataclass(frozen=True)
class WienerStart(Stage):
    """The posterior mean, or a draw, under a Gaussian prior with the images' spectrum.

    For a nonlinear operator it is found by descent from the stage before.
    """

    name: ClassVar[str] = "wiener_start"
    max_power: float
    nonlinear: bool
    draws: bool

    def __call__(self, context: StageContext, x: Tensor) -> Tensor:
        problem, power, draw = (
            context.problem,
            bounded(context.power, self.max_power),
            context.noise if self.draws else None,
        )
        if self.nonlinear:
            return to_unit_range(fista(problem, problem.blank(), power, to_model_range(x), None, draw))
        return to_unit_range(gaussian_posterior_mean(problem, problem.blank(), power, draw))


@dataclass(frozen=True)
class FlatStart(Stage):
    """An image of one intensity."""

    name: ClassVar[str] = "flat_start"
    intensity: float

    def __call__(self, context: StageContext, x: Tensor) -> Tensor:
        return context.problem.blank() + self.intensity


@dataclass(frozen=True)
class Linearise(Stage):
    """Replace an operator of constant Jacobian, such as JPEG, by its linear part for the stages that follow."""

    name: ClassVar[str] = "linearise"
    max_power: float

    def __call__(self, context: StageContext, x: Tensor) -> Tensor:
        context.problem = linear_part(context.problem, bounded(context.power, self.max_power))
        return x
