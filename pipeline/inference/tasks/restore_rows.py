"""What a worker does with a batch of measurements."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pipeline.data.datasets.measurements import Measurement
from pipeline.data.images.transforms import resized, with_channels
from pipeline.data.results.schemas import tensor_cells
from pipeline.data.results.std_map import pack_spread
from pipeline.errors import BadRow
from pipeline.evaluation.metrics import psnr, scored_truth, ssim
from pipeline.inference.engine.worker import OverlappingTask, Record, WorkerContext
from pipeline.inference.tasks.bounds import Bounding, Conditions, Scoring
from pipeline.inference.tasks.problems import build_problem, stated_damage
from pipeline.inference.tasks.records import NOT_FINITE, ResultRows
from pipeline.inverse.assembly import collate
from pipeline.inverse.calibration import damage_keys, measured_share
from pipeline.inverse.diagnostics import row_flags
from pipeline.inverse.noise import Noise
from pipeline.inverse.operators import Operator
from pipeline.inverse.plain import is_picture, plain_reconstruction
from pipeline.inverse.problem import Problem
from pipeline.inverse.repair import Treatment
from pipeline.inverse.scaling import as_intensities
from pipeline.inverse.solve import Solution, solve
from pipeline.inverse.solvers import Solver

MAX_DRAWN_VALUES = 2**27


@dataclass(frozen=True)
class RestoreRowsTask(OverlappingTask):
    solver: Solver
    operator: Operator | None
    noise: Noise | None
    seed: int
    results: ResultRows
    samples: int = 1
    strength: float = 1.0
    tile: int | None = None
    label: str | None = None
    kept: tuple[str, ...] = ()
    """The tensors that the output has besides x, such as `spread` and `draws`."""
    intervals: Scoring | Bounding | None = None
    treatment: Treatment | None = None
    """That of the one row, if its damage was found unaided."""

    def __call__(self, rows: Sequence[Measurement], context: WorkerContext) -> list[Record]:
        failures, valid_rows, units = [], [], context.prior.card.units
        for row in rows:
            try:
                problem = build_problem(row, self.operator, self.noise, self.strength, units)
                self._check_uncertainty(row, problem)
                valid_rows.append((row, problem, row.true_image(problem.x_shape, units)))
            except BadRow as error:
                failures.append(self.failed(row, str(error)))
        if not valid_rows:
            return failures
        problems, ids = [problem for _, problem, _ in valid_rows], [row.id for row, _, _ in valid_rows]
        # A row's own tensors can decide how it is brought to [0, 1].
        if len({(type(each.operator), repr(each.noise)) for each in problems}) > 1:
            return [record for row, _, _ in valid_rows for record in self([row], context)] + failures
        solution, flags = context.compute(lambda: self._solve(problems, ids, context))
        operator, noise = stated_damage(valid_rows[0][0], self.operator, self.noise)
        assert noise is not None
        details = {
            "operator": operator.model_dump(mode="json", exclude_none=True),
            "noise": noise.times(self.strength).model_dump(mode="json"),
            "seed": self.seed,
            **({} if self.label is None else {"label": self.label}),
        }
        results = []
        for place, (row, problem, truth) in enumerate(valid_rows):
            x, residual = solution.x[place].numpy(), float(solution.residual[place])
            spread, draws = (
                None if each is None else each[place].numpy() for each in (solution.spread, solution.draws)
            )
            before = None if truth is None else as_image(problem)
            scored = None if truth is None else scored_truth(truth, units)
            known = {} if before is None or scored is None else {"measurement_psnr": psnr(before, scored)}
            solver = {"solver": solution.details_of(row.id), "flags": flags[row.id]}
            if self.treatment and math.isfinite(residual):
                x = self.treatment.finished(problem, torch.from_numpy(x), self.seed, row.id).numpy()
                solver |= {"confidence": {}} | self.treatment.record(flags[row.id])
            try:
                if not math.isfinite(residual) or (spread is not None and not np.isfinite(spread).all()):
                    raise BadRow(NOT_FINITE)
                columns, drawn = self._uncertainty(row, problem, x, spread, draws, truth)
                cells = self.results.ok(row, x, solver | details | known | drawn, units)
                cells |= columns | row.carried | {"residual": residual}
            except BadRow as error:
                results.append(self.failed(row, str(error)))
            else:
                x = units.to_unit(x)
                results.append(cells if scored is None else cells | {"psnr": psnr(x, scored), "ssim": ssim(x, scored)})
        return results + failures

    def _check_uncertainty(self, row: Measurement, problem: Problem) -> None:
        """Fail a row before it is solved, if its draws cannot be stored or no calibration holds for it."""
        if "draws" in self.kept and (values := self.samples * math.prod(problem.x_shape)) > MAX_DRAWN_VALUES:
            raise BadRow(
                f"its draws have {values:,} values, and the limit is {MAX_DRAWN_VALUES:,}. "
                "Lower samples, or leave out keep_draws."
            )
        if isinstance(self.intervals, Bounding):
            self.intervals.calibration.factor(*self._conditions(row, problem))

    def _conditions(self, row: Measurement, problem: Problem) -> Conditions:
        return damage_keys(*stated_damage(row, self.operator, self.noise)), measured_share(problem)

    def _uncertainty(
        self,
        row: Measurement,
        problem: Problem,
        x: np.ndarray,
        spread: np.ndarray | None,
        draws: np.ndarray | None,
        truth: np.ndarray | None,
    ) -> tuple[Record, dict[str, Any]]:
        """The cells and the details that several draws add to a result."""
        if spread is None:
            return {}, {}
        cells = tensor_cells("spread", spread) if "spread" in self.kept else {}
        cells |= {} if draws is None else tensor_cells("draws", draws)
        details = {"samples": self.samples, "spread": pack_spread(spread)}
        if self.intervals:
            more_cells, more_details = self.intervals(self._conditions(row, problem), x, spread, truth)
            return cells | more_cells, details | more_details
        return cells, details

    def _solve(
        self, problems: list[Problem], ids: list[str | int], context: WorkerContext
    ) -> tuple[Solution, dict[str | int, list[str]]]:
        """The solution, back on the host and in the data's own units, and each row's flags."""
        batch = collate(problems, context.device)
        solution = solve(
            context.prior,
            batch,
            self.solver,
            seed=self.seed,
            ids=ids,
            samples=self.samples,
            tile=self.tile,
            label=self.label,
            on_progress=context.on_progress,
            keep_draws="draws" in self.kept,
        )
        saved = solution.x if self.results.format == "tensor" else solution.x.clamp(0, 1)
        flags = dict(zip(ids, row_flags(batch, saved, context.prior.card), strict=True))
        spread = None if solution.spread is None else solution.spread.cpu()
        on_host = Solution(solution.x.cpu(), solution.residual.cpu(), solution.details, spread, solution.draws)
        return on_host.in_units(context.prior.card.units), flags

    def failed(self, row: Measurement, cause: str) -> Record:
        return self.results.failed(row, f'{row.file}, id "{row.id}": {cause}') | row.carried


def as_image(problem: Problem) -> np.ndarray | None:
    """What a single row shows without a prior: y resized and black where it is missing, or a plain reconstruction."""
    if not is_picture(problem):
        plain = plain_reconstruction(problem)
        return None if plain is None else plain[0].numpy()
    y = as_intensities(problem)[0].numpy()
    channels, height, width = problem.x_shape
    y = y if y.shape[1:] == (height, width) else resized(y, height, width)
    return y if len(y) == channels else with_channels(y, channels)
