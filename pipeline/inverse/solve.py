"""Plan and execute a batch with a prior: match channels, give each row its noise, and keep its best run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from pydantic import JsonValue
from torch import Tensor

from pipeline.diffusion.denoiser import per_row
from pipeline.diffusion.randomness import NoiseSource, RowNoise, row_generator
from pipeline.diffusion.samplers.base import OnProgress
from pipeline.inverse.channels import match_channels
from pipeline.inverse.plan import Details, Plan, PriorFacts, StageContext, execute
from pipeline.inverse.problem import Problem
from pipeline.inverse.solvers import Solver
from pipeline.inverse.symmetry import Symmetries
from pipeline.inverse.tiling import Tiled
from pipeline.networks.prior import Prior


@dataclass(frozen=True)
class Solution:
    x: Tensor
    """(B, C, H, W) on [0, 1], not clamped. A row that cannot be solved is not finite."""
    residual: Tensor
    """(B,): see `Problem.residual`."""
    details: Details
    """The method, the settings and the plan. Where rows' plans differ, `rows` has each one's by its id."""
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
    on_progress: OnProgress = lambda fraction: None,
) -> Solution:
    """Each row's result depends on that row, its id and the seed alone. `tile` is the side of the denoiser's tiles."""
    if samples < 1:
        raise ValueError(f"samples is {samples}. It should be at least 1.")
    denoiser, matched, spectrum = match_channels(Tiled.of(prior, prior.card, tile), prior.card, problem)
    facts = PriorFacts(prior.card.sde, spectrum, prior.card.patches, prior.parameter_count())
    groups = _rows_by_plan(solver.plans(matched, facts, draws=samples > 1))
    runs = solver.runs or problem.operator.runs()

    def solved(plan: Plan, rows: list[int], on_progress: OnProgress) -> Solution:
        own, own_matched = (each if len(groups) == 1 else each.rows(rows) for each in (problem, matched))

        def one_run(draw: int) -> Tensor:
            context = StageContext(
                own_matched, denoiser, facts, partial(_new_noise, seed, [ids[row] for row in rows], draw)
            )
            x = execute(plan.stages, context, part_of(on_progress, draw, samples * runs))
            return x if matched is problem else x.mean(dim=1, keepdim=True)

        def best_run(sample: int) -> Tensor:
            return _best_fit(own, one_run, range(sample * runs, (sample + 1) * runs))

        x, spread = (best_run(0), None) if samples == 1 else _mean_and_spread(best_run, samples, Symmetries(own))
        on_progress(1.0)
        return Solution(x, own.residual(x), plan.record() | {"runs": runs}, spread)

    parts = [solved(*group, part_of(on_progress, index, len(groups))) for index, group in enumerate(groups)]
    return parts[0] if len(parts) == 1 else _joined(parts, [rows for _, rows in groups], ids)


def _rows_by_plan(plans: list[Plan]) -> list[tuple[Plan, list[int]]]:
    distinct: list[Plan] = []
    for plan in plans:
        distinct += [] if plan in distinct else [plan]
    return [(plan, [row for row, own in enumerate(plans) if own == plan]) for plan in distinct]


def _new_noise(seed: int, ids: Sequence[str | int], draw: int, purpose: str) -> NoiseSource:
    if purpose != "holes":
        return RowNoise(seed, ids, purpose, draw)
    # This noise is drawn in double precision, as it was for stored results, so that they can be made again.
    generators = [row_generator(seed, row_id, purpose, draw) for row_id in ids]
    return lambda like: torch.stack(
        [torch.from_numpy(generator.standard_normal(like.shape[1:])).to(like) for generator in generators]
    )


def _best_fit(problem: Problem, one_run: Callable[[int], Tensor], draws: range) -> Tensor:
    """For each row, the run with the lowest residual."""
    best = one_run(draws[0])
    if len(draws) == 1:
        return best
    least = problem.residual(best)
    for x in map(one_run, draws[1:]):
        residual = problem.residual(x)
        better = (residual < least) | least.isnan()
        best, least = torch.where(per_row(better), x, best), torch.where(better, residual, least)
    return best


def _mean_and_spread(draw: Callable[[int], Tensor], count: int, symmetries: Symmetries) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation of `count` draws, by Welford's update, which keeps none of them."""
    mean = draw(0)
    squares = torch.zeros_like(mean)
    for done in range(1, count):
        step = symmetries.nearest(draw(done), mean) - mean
        mean, squares = mean + step / (done + 1), squares + step.square() * (done / (done + 1))
    return mean, (squares / (count - 1)).sqrt()


def _joined(parts: list[Solution], groups: list[list[int]], ids: Sequence[str | int]) -> Solution:
    """One solution in the batch's order. Its details keep at the top what all rows share."""
    order = torch.tensor([row for rows in groups for row in rows]).argsort().tolist()
    shared = {key: value for key, value in parts[0].details.items() if all(p.details.get(key) == value for p in parts)}
    by_id: Details = {str(ids[row]): part.details for part, rows in zip(parts, groups, strict=True) for row in rows}
    spreads = [part.spread for part in parts if part.spread is not None]
    return Solution(
        torch.cat([part.x for part in parts])[order],
        torch.cat([part.residual for part in parts])[order],
        {"method": "by_row", **shared, "rows": by_id},
        torch.cat(spreads)[order] if spreads else None,
    )


def part_of(on_progress: OnProgress, index: int, count: int) -> OnProgress:
    """Report the progress of one of `count` equal parts as that of the whole."""
    return lambda fraction: on_progress((index + fraction) / count)
