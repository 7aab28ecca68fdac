"""Solve a batch with a prior: match channels, give each row its own noise, keep its best run, and sum up its draws."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from pydantic import JsonValue
from torch import Tensor

from pipeline.diffusion.denoiser import per_row
from pipeline.diffusion.randomness import RowNoise
from pipeline.diffusion.samplers.base import OnProgress
from pipeline.inverse.channels import match_channels
from pipeline.inverse.problem import Problem
from pipeline.inverse.solvers import Solver
from pipeline.inverse.solvers.base import Details
from pipeline.inverse.symmetry import Twins
from pipeline.inverse.tiling import Tiled
from pipeline.networks.prior import Prior


@dataclass(frozen=True)
class Solution:
    x: Tensor
    """(B, C, H, W) on [0, 1], not clamped. A row that cannot be solved is not finite."""
    residual: Tensor
    """(B,): see `Problem.residual`."""
    details: Details
    """The method and the settings that were used."""
    spread: Tensor | None = None
    """(B, C, H, W): the standard deviation of several samples, whose mean is x."""

    def details_of(self, row_id: str | int) -> JsonValue:
        rows = self.details.get("rows")
        return rows[str(row_id)] if isinstance(rows, dict) else self.details


@torch.no_grad()
def solve(
    prior: Prior,
    problem: Problem,
    solver: Solver,
    *,
    seed: int,
    ids: Sequence[str | int],
    samples: int = 1,
    tile: int | None = None,
    on_progress: OnProgress = lambda share: None,
) -> Solution:
    """Each row's result depends on that row, its id and the seed alone. `tile` is the side of the denoiser's tiles."""
    if samples < 1:
        raise ValueError(f"samples is {samples}. It should be at least 1.")
    solver = solver.suited_to(prior)
    denoiser, posed, spectrum = match_channels(Tiled.of(prior, prior.card, tile), prior.card, problem)
    if solver.by_linearity and len(set(posed.linearity)) > 1:
        return _solve_apart(prior, problem, posed.linearity, solver, seed, ids, samples, tile, on_progress)
    runs = solver.runs or problem.operator.runs()
    method = solver.restore if samples == 1 else solver.draw

    def best_run(sample: int) -> Tensor:
        best, least = None, problem.y.new_full((len(problem.y),), torch.nan)
        for draw in range(sample * runs, (sample + 1) * runs):
            noise = RowNoise(seed, ids, "restore", draw)
            x = method(denoiser, prior.card.sde, posed, noise, part_of(on_progress, draw, samples * runs), spectrum)
            x = x if posed is problem else x.mean(dim=1, keepdim=True)
            if runs == 1:
                return x
            residual = problem.residual(x)
            better = (residual < least) | least.isnan()
            best = x if best is None else torch.where(per_row(better), x, best)
            least = torch.where(better, residual, least)
        assert best is not None
        return best

    x, spread = (best_run(0), None) if samples == 1 else _mean_and_spread(best_run, samples, Twins(problem))
    on_progress(1.0)
    details = solver.details(posed, prior.card.sde, spectrum, drawn=samples > 1)
    return Solution(x, problem.residual(x), details | {"runs": runs}, spread)


def _mean_and_spread(draw: Callable[[int], Tensor], count: int, twins: Twins) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation of `count` draws, by Welford's update, which keeps none of them."""
    mean = draw(0)
    squares = torch.zeros_like(mean)
    for done in range(1, count):
        step = twins.nearest(draw(done), mean) - mean
        mean, squares = mean + step / (done + 1), squares + step.square() * (done / (done + 1))
    return mean, (squares / (count - 1)).sqrt()


def _solve_apart(
    prior: Prior,
    problem: Problem,
    groups: Sequence[str],
    solver: Solver,
    seed: int,
    ids: Sequence[str | int],
    samples: int,
    tile: int | None,
    on_progress: OnProgress,
) -> Solution:
    """Solve a batch group by group, where the operator is linear for some rows' tensors and not for others'."""
    x, residual = problem.blank(), problem.y.new_zeros(len(problem.y))
    spread = problem.blank() if samples > 1 else None
    names = sorted(set(groups))
    by_id: Details = {}
    for index, name in enumerate(names):
        rows = [row for row, group in enumerate(groups) if group == name]
        own, progress = [ids[row] for row in rows], part_of(on_progress, index, len(names))
        part = solve(
            prior, problem.rows(rows), solver, seed=seed, ids=own, samples=samples, tile=tile, on_progress=progress
        )
        x[rows], residual[rows] = part.x, part.residual
        if spread is not None and part.spread is not None:
            spread[rows] = part.spread
        by_id |= {str(row_id): part.details for row_id in own}
    return Solution(x, residual, {"kind": solver.model_dump()["kind"], "method": "by_row", "rows": by_id}, spread)


def part_of(on_progress: OnProgress, index: int, count: int) -> OnProgress:
    return lambda share: on_progress((index + share) / count)
