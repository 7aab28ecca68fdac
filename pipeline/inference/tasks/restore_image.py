"""Restoring one picture from a file, whose noise is seldom known."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.diffusion.randomness import row_generator
from pipeline.diffusion.samplers.base import OnProgress
from pipeline.errors import BadRow
from pipeline.inference.engine.worker import WorkerContext
from pipeline.inference.tasks.flags import fit_flags
from pipeline.inference.tasks.problems import check_unknown
from pipeline.inference.tasks.records import NOT_FINITE
from pipeline.inference.tasks.stages import Stages, is_flawless, unchanged
from pipeline.inverse.estimators.noise import estimate_noise
from pipeline.inverse.noise import Gaussian, Noise
from pipeline.inverse.operators import Chain, Identity, Mask, Operator
from pipeline.inverse.problem import Problem
from pipeline.inverse.solve import Solution, solve
from pipeline.inverse.solvers import Auto, Solver

MAX_SOLVED_PIXELS = 2**26
"""The largest result, in pixels, for any damage other than noise and masks."""


class RestoredImage(NamedTuple):
    pixels: np.ndarray
    residual: float
    details: dict[str, Any]
    spread: np.ndarray | None


@dataclass(frozen=True)
class ImageRestorer:
    solver: Solver
    operator: Operator | None
    noise: Noise | None
    given: Mapping[str, np.ndarray]
    """The user's kernel."""
    strength: float
    samples: int
    tile: int | None
    seed: int

    def __call__(
        self, name: str, pixels: np.ndarray, observed: np.ndarray | None, context: WorkerContext
    ) -> RestoredImage:
        y, seen = torch.from_numpy(pixels), None if observed is None else torch.from_numpy(observed)
        found = self.noise or estimate_noise(y, seen)
        problem = self._pose(y, seen, found.times(self.strength), context.device)

        def solved(problem: Problem, solver: Solver, on_progress: OnProgress) -> Solution:
            options = {"seed": self.seed, "samples": self.samples}
            return solve(context.prior, problem, solver, ids=[name], tile=self.tile, on_progress=on_progress, **options)

        stages = None
        if isinstance(self.solver, Auto) and isinstance(problem.noise, Gaussian) and self.samples == 1:
            stages = Stages(
                self.solver, problem.noise, solved, row_generator(self.seed, name, "holes"), context.on_progress
            )
        if isinstance(self.solver, Auto) and is_flawless(problem):
            solution = unchanged(problem.y, self.samples)
        else:
            if not (stages and isinstance(problem.operator, Identity | Mask)):
                _check_shape(problem)
            solution = stages(problem) if stages else solved(problem, self.solver, context.on_progress)
        if not math.isfinite(solution.x.sum()) or (
            solution.spread is not None and not solution.spread.isfinite().all()
        ):
            raise BadRow(NOT_FINITE)
        # As it will be saved. A result may fit only by values that no file can hold.
        x = solution.x.clamp(0, 1)
        residual = float(problem.residual(x))
        details = {
            "solver": solution.details,
            "operator": problem.operator.model_dump(mode="json", exclude_none=True),
            "noise": problem.noise.model_dump(mode="json"),
            **({"estimated_noise": found.sigma} if self.noise is None and isinstance(found, Gaussian) else {}),
            "flags": fit_flags(problem, x, context.prior.card)[0],
        }
        spread = None if solution.spread is None else solution.spread[0].cpu().numpy()
        return RestoredImage(x[0].cpu().numpy(), residual, details, spread)

    def _pose(self, y: Tensor, observed: Tensor | None, noise: Noise, device: torch.device) -> Problem:
        own = self.operator.operators if isinstance(self.operator, Chain) else (self.operator,)
        # Without a mask for this file, nothing of it is missing.
        left_out = Identity if observed is not None else Identity | Mask
        steps = [each.stored() for each in own if each and not isinstance(each.stored(), left_out)]
        tensors = {name: torch.tensor(values) for name, values in self.given.items()}
        if observed is not None:
            # A chain may say where the mask acts. Otherwise it marks the damage to the picture as it is.
            steps += [] if any(isinstance(each, Mask) for each in steps) else [Mask()]
            tensors["mask"] = observed.float()
        operator = Chain(operators=tuple(steps)) if len(steps) > 1 else steps[0] if steps else Identity()
        operator.check(tensors)
        batched = {name: values[None].to(device) for name, values in tensors.items()}
        return Problem(y[None].to(device), operator, noise, batched, operator.unknown_shape(tuple(y.shape)))


def _check_shape(problem: Problem) -> None:
    check_unknown(problem.x_shape, MAX_SOLVED_PIXELS)
    made, has = (list(each.shape[1:]) for each in (problem.predict(problem.blank()), problem.y))
    if made != has:
        raise BadRow(f"the image is {has}, but {problem.operator.kind} makes {made}. Choose another operator.")
