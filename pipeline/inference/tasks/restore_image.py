"""Restoring one picture from a file, whose noise is seldom known."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from pipeline.errors import BadRow
from pipeline.inference.engine.worker import WorkerContext
from pipeline.inference.tasks.problems import check_unknown
from pipeline.inference.tasks.records import NOT_FINITE
from pipeline.inverse.diagnostics import fit_flags
from pipeline.inverse.estimators import estimate
from pipeline.inverse.estimators.base import Damage
from pipeline.inverse.noise import Gaussian, Noise
from pipeline.inverse.operators import Chain, Identity, Mask, Operator
from pipeline.inverse.problem import Problem
from pipeline.inverse.solve import solve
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
        y = torch.from_numpy(pixels)
        damage, confidences = estimate(y, self._stated(observed))
        operator, noise = _whole_operator(damage), damage.noise or Gaussian(sigma=0)
        batched = {column: values[None].to(context.device) for column, values in damage.tensors.items()}
        x_shape = operator.unknown_shape(tuple(y.shape))
        problem = Problem(y[None].to(context.device), operator, noise.times(self.strength), batched, x_shape)
        if not self._takes_any_size(problem):
            _check_shape(problem)
        solution = solve(
            context.prior,
            problem,
            self.solver,
            seed=self.seed,
            ids=[name],
            samples=self.samples,
            tile=self.tile,
            on_progress=context.on_progress,
        )
        if not math.isfinite(solution.x.sum()) or (
            solution.spread is not None and not solution.spread.isfinite().all()
        ):
            raise BadRow(NOT_FINITE)
        # The residual is that of the clamped image, since a fit may rely on values that no file can hold.
        x = solution.x.clamp(0, 1)
        residual = float(problem.residual(x))
        details = {
            "solver": solution.details,
            "operator": problem.operator.model_dump(mode="json", exclude_none=True),
            "noise": problem.noise.model_dump(mode="json"),
            **({"estimated_noise": noise.model_dump().get("sigma")} if "noise" in confidences else {}),
            **({"confidence": confidences} if confidences else {}),
            "flags": fit_flags(problem, x, context.prior.card)[0],
        }
        spread = None if solution.spread is None else solution.spread[0].cpu().numpy()
        return RestoredImage(x[0].cpu().numpy(), residual, details, spread)

    def _takes_any_size(self, problem: Problem) -> bool:
        """Whether the work goes by tiles and windows, as `auto`'s does for noise and masks."""
        noise = problem.noise.as_gaussian()
        by_parts = (
            noise and problem.operator.copies_pixels() and (self.samples == 1 or not (noise.sigma or problem.tensors))
        )
        return bool(by_parts and isinstance(self.solver, Auto))

    def _stated(self, observed: np.ndarray | None) -> Damage:
        """The job's operator, noise and kernel, with this file's mask."""
        tensors = {name: torch.tensor(values) for name, values in self.given.items()}
        mask = {} if observed is None else {"mask": torch.from_numpy(observed).float()}
        return Damage(self.operator, tensors | mask, self.noise)


def _whole_operator(damage: Damage) -> Operator:
    """The operator with a mask in it exactly if the picture has one."""
    own = damage.operator.operators if isinstance(damage.operator, Chain) else (damage.operator,)
    left_out = Identity if "mask" in damage.tensors else Identity | Mask
    steps = [each.stored() for each in own if each and not isinstance(each.stored(), left_out)]
    # A chain may say where the mask acts. Otherwise it marks the damage to the picture as it is.
    if "mask" in damage.tensors and not any(isinstance(each, Mask) for each in steps):
        steps.append(Mask())
    operator = Chain(operators=tuple(steps)) if len(steps) > 1 else steps[0] if steps else Identity()
    operator.check(damage.tensors)
    return operator


def _check_shape(problem: Problem) -> None:
    check_unknown(problem.x_shape, MAX_SOLVED_PIXELS)
    made, has = (list(each.shape[1:]) for each in (problem.predict(problem.blank()), problem.y))
    if made != has:
        raise BadRow(f"the image is {has}, but {problem.operator.kind} makes {made}. Choose another operator.")
