"""How `auto` takes a picture from a file: its damage and its noise in turn.

One pass of the prior removes noise better than a solver's levels do, and only that pass heeds grain.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

import torch
from numpy.random import Generator
from torch import Tensor

from pipeline.diffusion.samplers.base import OnProgress
from pipeline.inverse.noise import Gaussian, Grain
from pipeline.inverse.operators import Identity, Mask
from pipeline.inverse.problem import Problem
from pipeline.inverse.solve import Solution, part_of
from pipeline.inverse.solvers import Auto
from pipeline.inverse.solvers.auto.denoising import unclipped

LEAST_NOISE = 0.5 / 255
"""An image whose noise has a smaller standard deviation is not denoised."""
WINDOW, _MARGIN = 1024, 48
_VISIBLE_NOISE = 2.5 / 255
_LEFT_BY_DENOISING = 0.25
_FEW_MISSING = 0.25


def is_flawless(problem: Problem) -> bool:
    noise = problem.noise
    return isinstance(problem.operator, Identity) and isinstance(noise, Gaussian) and noise.sigma < LEAST_NOISE


def unchanged(y: Tensor, samples: int = 1) -> Solution:
    spread = torch.zeros_like(y) if samples > 1 else None
    return Solution(y, y.new_zeros(1), {"kind": "auto", "method": "unchanged"}, spread)


@dataclass(frozen=True)
class Stages:
    solver: Auto
    noise: Gaussian
    solve: Callable[[Problem, Auto, OnProgress], Solution]
    generator: Generator
    on_progress: OnProgress

    def __call__(self, problem: Problem) -> Solution:
        if isinstance(problem.operator, Identity):
            return self._denoised(problem.y, self.on_progress)
        first, second = (part_of(self.on_progress, index, 2) for index in range(2))
        observed = problem.operator.observed(problem.y, problem.tensors)
        few_missing, visible = (
            observed is None or observed.mean() >= 1 - _FEW_MISSING,
            self.noise.sigma > _VISIBLE_NOISE,
        )
        if isinstance(problem.operator, Mask):
            # A thin scratch needs fewer levels than an image that is mostly holes.
            solver = (
                self.solver.model_copy(update={"steps": -(-self.solver.steps // 2)}) if few_missing else self.solver
            )
            filled = self._filled(problem, solver, first if few_missing else self.on_progress)
            if few_missing:
                y = torch.where(problem.observed, problem.y, self.noise.corrupt(filled.x, self.generator).clamp_(0, 1))
                return replace(filled, x=torch.where(problem.observed, self._denoised(y, second).x, filled.x))
            return filled if visible else replace(filled, x=torch.where(problem.observed, problem.y, filled.x))
        if isinstance(self.noise, Grain) and visible and few_missing:
            left = Gaussian(sigma=_LEFT_BY_DENOISING * self.noise.sigma)
            return self.solve(replace(problem, y=self._denoised(problem.y, first).x, noise=left), self.solver, second)
        return self.solve(problem, self.solver, self.on_progress)

    def _denoised(self, y: Tensor, on_progress: OnProgress) -> Solution:
        if self.noise.sigma < LEAST_NOISE:
            return unchanged(y)
        solution = self.solve(Problem(y, Identity(), self.noise, {}, tuple(y.shape[1:])), self.solver, on_progress)
        # JPEG has smeared what was cut off of grain.
        return (
            solution if isinstance(self.noise, Grain) else replace(solution, x=unclipped(solution.x, self.noise.sigma))
        )

    def _filled(self, problem: Problem, solver: Auto, on_progress: OnProgress) -> Solution:
        """A mask acts pixel by pixel, so a large scan is mended window by window. Each sees those before it."""
        x, known, (height, width) = problem.y.clone(), problem.tensors["mask"].clone(), problem.y.shape[2:]
        corners, details = list(product(range(0, height, WINDOW), range(0, width, WINDOW))), {}
        for index, (top, left) in enumerate(corners):
            inner = ..., slice(top, top + WINDOW), slice(left, left + WINDOW)
            if known[inner].all():
                continue
            above, beside = min(top, _MARGIN), min(left, _MARGIN)
            outer = ..., slice(top - above, top + WINDOW + _MARGIN), slice(left - beside, left + WINDOW + _MARGIN)
            part = replace(problem, y=x[outer], tensors={"mask": known[outer]}, x_shape=tuple(x[outer].shape[1:]))
            solution = self.solve(part, solver, part_of(on_progress, index, len(corners)))
            x[inner], details = solution.x[..., above : above + WINDOW, beside : beside + WINDOW], solution.details
            known[inner] = 1
        return Solution(x, x.new_zeros(1), details)
