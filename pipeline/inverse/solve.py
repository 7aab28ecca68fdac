"""Plan and execute a batch with a prior: match channels, give each row its noise, and keep its best run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import cast

import torch
from torch import Tensor

from pipeline.diffusion.denoiser import per_row
from pipeline.diffusion.noise_profile import NoiseMix, NoiseProfile
from pipeline.diffusion.randomness import NoiseSource, PositionNoise, RowNoise, row_generator
from pipeline.diffusion.samplers.base import OnProgress
from pipeline.inverse.channels import GreyAsColour, match_channels
from pipeline.inverse.diagnostics import Fit
from pipeline.inverse.plan import Details, Plan, PriorFacts, StageContext, execute
from pipeline.inverse.problem import Problem, row_sum
from pipeline.inverse.solvers import Solver
from pipeline.inverse.symmetry import Symmetries
from pipeline.inverse.tiling import Tiled
from pipeline.inverse.windows import LARGE_PIXELS, Window, release_freed_memory, windows
from pipeline.networks.prior import Prior
from pipeline.units import ValueRange

KEYED_NOISE_PIXELS = 2**18
"""Past this size, `auto` computes its noise from each pixel's position, whether or not there are windows."""

NoiseMaker = Callable[[Sequence[str | int], int, str], NoiseSource]
"""Makes the noise of these rows, for this draw and this use."""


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
    draws: Tensor | None = None
    """(B, samples, C, H, W) on the CPU, with `keep_draws`."""

    def details_of(self, row_id: str | int) -> Details:
        rows = self.details.get("rows")
        return cast(Details, rows[str(row_id)]) if isinstance(rows, dict) else self.details

    def in_units(self, units: ValueRange) -> "Solution":
        """With its images in the data's own units, for a prior with this range."""
        spread = None if self.spread is None else units.width * self.spread
        draws = None if self.draws is None else units.from_unit(self.draws)
        return replace(self, x=units.from_unit(self.x), spread=spread, draws=draws)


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
    label: str | None = None,
    on_progress: OnProgress = lambda fraction: None,
    keep_draws: bool = False,
) -> Solution:
    """Each row's result depends on that row, its id and the seed alone.

    `tile` is the side of the denoiser's tiles, and `label` the class of all rows, for a conditional prior.
    """
    if len(ids) != len(problem.y):
        raise ValueError(
            f"ids has {len(ids)} entries, but y has the shape {list(problem.y.shape)}, which is {len(problem.y)} rows. "
            "Give y a first axis for the batch, and one id for each row."
        )
    if samples < 1:
        raise ValueError(f"samples is {samples}. It should be at least 1.")
    job = SolveJob(prior, solver, seed, ids, samples, tile, label, keep_draws)
    parts = windows(problem, solver.is_local() and samples == 1)
    if len(parts) == 1:
        return _solve_window(job, problem, _noise_maker(job, problem, parts[0], problem), on_progress)
    return solve_into(problem.blank(), job, problem, problem.y.device, on_progress)[0]


@dataclass(frozen=True)
class SolveJob:
    """The arguments of `solve` that all windows share."""

    prior: Prior
    solver: Solver
    seed: int
    ids: Sequence[str | int]
    samples: int
    tile: int | None
    label: str | None = None
    keep_draws: bool = False
    saves_memory: bool = False

    def denoiser(self) -> Tiled:
        own = self.prior if self.label is None else _OfClass(self.prior, self.prior.class_index(self.label))
        return Tiled.of(own, self.prior.card, self.tile, self.saves_memory)


@dataclass(frozen=True)
class _OfClass:
    """A conditional prior with its class fixed, for however many tiles, channels or flipped copies a pass holds."""

    prior: Prior
    index: int

    def with_variance(
        self, noisy: Tensor, sigma: Tensor, label: Tensor | None = None, profile: NoiseProfile | None = None
    ) -> tuple[Tensor, Tensor | None]:
        return self.prior.with_variance(noisy, sigma, torch.full_like(sigma, self.index, dtype=torch.long), profile)

    def __call__(
        self, noisy: Tensor, sigma: Tensor, label: Tensor | None = None, profile: NoiseProfile | None = None
    ) -> Tensor:
        return self.with_variance(noisy, sigma, label, profile)[0]


@torch.no_grad()
def solve_into(
    result: Tensor,
    job: SolveJob,
    problem: Problem,
    device: torch.device,
    on_progress: OnProgress,
    clamp: bool = False,
    white: int | None = None,
    finish: Callable[[Problem, Tensor], Tensor] | None = None,
) -> tuple[Solution, Fit]:
    """Solve window by window on `device`. The problem and `result` may lie elsewhere, and hold whole numbers.

    Each window has a plan of its own, so one without holes is only denoised. A row's details are those of the window
    where it has the most missing. `white` is the whole number that stands for 1, if that is not their largest.
    `finish` changes each window's result once its fit has been judged.
    """
    parts = windows(problem, job.solver.is_local() and job.samples == 1)
    job = replace(job, saves_memory=device.type == "cpu" and math.prod(problem.x_shape[1:]) > LARGE_PIXELS)
    fits, plans, spread = [], [], None
    for index, window in enumerate(parts):
        part = window.of(problem, device, white)
        solution = _solve_window(
            job, part, _noise_maker(job, problem, window, part), part_of(on_progress, index, len(parts))
        )
        x = solution.x.clamp(0, 1) if clamp else solution.x
        fit = Fit.of(part, x, window.kept_of_y(part))
        # Neither a hole nor a whole number would show that a value is not finite.
        fits.append(fit._replace(squared_misfit=fit.squared_misfit + 0 * row_sum(solution.x).flatten()))
        if finish:
            x = finish(part, x).clamp(0, 1) if clamp else finish(part, x)
        window.write(x, result, white)
        observed, spread = part.observed.flatten(1).float().mean(dim=1).tolist(), solution.spread
        plans.append(list(zip(observed, map(solution.details_of, job.ids), strict=True)))
        del part, solution, x
        if not window.whole:
            release_freed_memory()
    fit, count = Fit.total(fits), {"windows": len(parts)} if len(parts) > 1 else {}
    details = [min(own, key=itemgetter(0))[1] | count for own in zip(*plans, strict=True)]
    return Solution(result, fit.residual(), _batch_details(details, job.ids), spread), fit


def _noise_maker(job: SolveJob, problem: Problem, window: Window, part: Problem) -> NoiseMaker:
    large = math.prod(problem.x_shape[1:]) > KEYED_NOISE_PIXELS or not window.whole
    if large and job.solver.is_local() and job.samples == 1:
        return lambda ids, draw, use: PositionNoise(job.seed, ids, use, draw, window.origin, part.x_shape[1:])
    return partial(_new_noise, job.seed)


def _solve_window(job: SolveJob, problem: Problem, new_noise: NoiseMaker, on_progress: OnProgress) -> Solution:
    card, solver, ids, samples = job.prior.card, job.solver, job.ids, job.samples
    denoiser, matched, spectrum = match_channels(job.denoiser(), card, problem)
    noise = card.noise if matched is problem and isinstance(denoiser, Tiled | GreyAsColour) else NoiseMix()
    facts = PriorFacts(card.sde, spectrum, card.patches, job.prior.parameter_count(), noise)
    groups = _rows_by_plan(solver.plans(matched, facts, draws=samples > 1))
    runs = solver.runs or problem.operator.runs()

    def solved(plan: Plan, rows: list[int], on_progress: OnProgress) -> Solution:
        own, own_matched = (each if len(groups) == 1 else each.rows(rows) for each in (problem, matched))

        def one_run(draw: int) -> Tensor:
            context = StageContext(own_matched, denoiser, facts, partial(new_noise, [ids[row] for row in rows], draw))
            x = execute(plan.stages, context, part_of(on_progress, draw, samples * runs))
            return x if matched is problem else x.mean(dim=1, keepdim=True)

        def best_run(sample: int) -> Tensor:
            return _best_fit(own, one_run, range(sample * runs, (sample + 1) * runs))

        draws = torch.empty(len(rows), samples, *own.x_shape, device="cpu") if job.keep_draws and samples > 1 else None
        x, spread = (best_run(0), None) if samples == 1 else _mean_and_spread(best_run, samples, Symmetries(own), draws)
        on_progress(1.0)
        return Solution(x, own.residual(x), plan.record() | {"runs": runs}, spread, draws)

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


def _mean_and_spread(
    draw: Callable[[int], Tensor], count: int, symmetries: Symmetries, kept: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation of `count` draws, by Welford's update. Only `kept` gets the draws."""
    mean = draw(0)
    squares = torch.zeros_like(mean)
    if kept is not None:
        kept[:, 0] = mean.cpu()
    for done in range(1, count):
        x = symmetries.nearest(draw(done), mean)
        if kept is not None:
            kept[:, done] = x.cpu()
        step = x - mean
        mean, squares = mean + step / (done + 1), squares + step.square() * (done / (done + 1))
    return mean, (squares / (count - 1)).sqrt()


def _joined(parts: list[Solution], groups: list[list[int]], ids: Sequence[str | int]) -> Solution:
    """One solution in the batch's order."""
    order = torch.tensor([row for rows in groups for row in rows]).argsort().tolist()
    details = [part.details for part, rows in zip(parts, groups, strict=True) for _ in rows]
    spreads = [part.spread for part in parts if part.spread is not None]
    draws = [part.draws for part in parts if part.draws is not None]
    return Solution(
        torch.cat([part.x for part in parts])[order],
        torch.cat([part.residual for part in parts])[order],
        _batch_details([details[index] for index in order], ids),
        torch.cat(spreads)[order] if spreads else None,
        torch.cat(draws)[order] if draws else None,
    )


def _batch_details(rows: list[Details], ids: Sequence[str | int]) -> Details:
    """Where rows differ, this keeps at the top what they all share."""
    if all(each == rows[0] for each in rows):
        return rows[0]
    shared = {key: value for key, value in rows[0].items() if all(each.get(key) == value for each in rows)}
    return {"method": "by_row", **shared, "rows": dict(zip(map(str, ids), rows, strict=True))}


def part_of(on_progress: OnProgress, index: int, count: int) -> OnProgress:
    """Report the progress of one of `count` equal parts as that of the whole."""
    return lambda fraction: on_progress((index + fraction) / count)
