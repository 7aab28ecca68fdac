"""The probability-flow ODE with SciPy's adaptive steps. Each row has a solver, and the network still sees batches."""

import math
import threading
from collections.abc import Callable, Iterator
from itertools import pairwise
from queue import SimpleQueue
from typing import TYPE_CHECKING, Literal

import torch
from pydantic import Field
from torch import Tensor

from pipeline.diffusion.denoiser import Denoiser, per_row
from pipeline.diffusion.randomness import NoiseSource
from pipeline.diffusion.samplers.base import Sampler
from pipeline.diffusion.sde import Process
from pipeline.errors import Stopped

if TYPE_CHECKING:
    from numpy import ndarray

MAX_PASSES = 2000
"""From one time of the grid to the next."""


class _Abandoned(Exception):
    """Unwinds a solver whose questions are no longer answered."""


class _RowSolver(threading.Thread):
    """SciPy calls its function and waits. In a thread, it can wait until the other rows have asked too."""

    def __init__(self, state: "ndarray", start: float, end: float, tolerance: float) -> None:
        super().__init__(daemon=True)
        self.state, self.span, self.tolerance = state, (start, end), tolerance
        self.error: Exception | None = None
        self.questions: SimpleQueue[tuple[float, ndarray] | None] = SimpleQueue()
        self.answers: SimpleQueue[ndarray | None] = SimpleQueue()

    def _ask(self, time: float, state: "ndarray") -> "ndarray":
        self.questions.put((time, state))
        if (answer := self.answers.get()) is None:
            raise _Abandoned
        return answer

    def run(self) -> None:
        try:
            self._solve()
        except _Abandoned:
            self.state = self.state * math.nan
        except Exception as error:
            self.error = error
        finally:
            self.questions.put(None)

    def _solve(self) -> None:
        from scipy.integrate import RK45

        if not math.isfinite(self.state.sum()):
            raise _Abandoned
        start, end = self.span
        options = {"rtol": self.tolerance, "atol": self.tolerance, "first_step": abs(end - start)}
        solver = RK45(self._ask, start, self.state, end, **options)
        while solver.status == "running":
            solver.step()
        if solver.status == "failed":
            raise _Abandoned
        self.state = solver.y


def solve_rows(
    derivative: Callable[[Tensor, Tensor], Tensor], x: Tensor, start: float, end: float, tolerance: float
) -> Tensor:
    """Integrate dx = derivative(x, times (B,)) dt. A row that stops being finite comes back as NaN, alone.

    `derivative` always gets the whole batch, since it may hold labels or measurements for each row.
    """
    states = x.flatten(1).to("cpu", torch.float64, copy=True).numpy()
    times = torch.full((len(x),), start, dtype=torch.float64).numpy()
    solvers = [_RowSolver(state.copy(), start, end, tolerance) for state in states]
    try:
        for solver in solvers:
            solver.start()
        asking = dict(enumerate(solvers))
        for _ in range(MAX_PASSES):
            for row, solver in list(asking.items()):
                if (question := solver.questions.get()) is not None:
                    times[row], states[row] = question
                elif solver.error is not None:
                    raise solver.error
                else:
                    states[row] = asking.pop(row).state
            batch = torch.tensor(states).reshape(x.shape).to(x)
            if not asking:
                return batch
            answers = derivative(batch, torch.tensor(times).to(x)).detach().flatten(1).to("cpu", torch.float64)
            finite, rows = answers.isfinite().all(dim=1).tolist(), answers.numpy()
            for row, solver in asking.items():
                solver.answers.put(rows[row] if finite[row] else None)
        raise Stopped(
            f"The adaptive sampler did not reach sampler.tolerance={tolerance:g} in {MAX_PASSES:,} passes. "
            "Raise the tolerance, set precision=fp32, or use sampler.kind=heun."
        )
    finally:
        for solver in solvers:
            solver.answers.put(None)


class Adaptive(Sampler):
    """The probability-flow ODE by Dormand–Prince 5(4), with each row's own step sizes."""

    kind: Literal["adaptive"] = "adaptive"
    steps: int = Field(6, ge=1, le=1000, description="The fewest steps. More are taken where the tolerance needs them.")
    tolerance: float = Field(1e-4, ge=1e-10, le=0.1, description="The relative and absolute error allowed in a step.")

    def times(self, sde: Process) -> Tensor:
        return sde.power_grid(self.steps + 1)

    def trajectory(
        self, denoiser: Denoiser, sde: Process, x: Tensor, times: Tensor, noise: NoiseSource
    ) -> Iterator[Tensor]:
        def derivative(noisy: Tensor, sigma: Tensor) -> Tensor:
            return (noisy - denoiser(noisy, sigma)) / per_row(sigma)

        for now, after in pairwise(sde.along(times)):
            x = after.mu * solve_rows(derivative, x / now.mu, now.sigma, after.sigma, self.tolerance)
            yield x
