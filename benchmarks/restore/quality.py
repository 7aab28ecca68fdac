"""Quality and time of `auto` and of the baselines, on the same measurements."""

import time
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import torch

from benchmarks.restore.baselines import BATCH, Baselines
from benchmarks.restore.scores import features, scores
from benchmarks.restore.tasks import measure
from pipeline.inverse.solve import solve
from pipeline.inverse.solvers import DPS, Auto

IMAGES, DPS_IMAGES, TIMED_STEPS = 32, 8, 20
AUTO, STOCK_DPS, DIFFPIR, OUR_DPS = "`auto`", "DPS-1000", "DiffPIR-100", "our `dps`"


@dataclass(frozen=True)
class Result:
    scores: dict[str, list[float]] | None
    seconds: float
    """For one image."""
    settings: str = ""

    def mean(self, name, count=None):
        return float(np.mean(self.scores[name][:count]))


def restored(prior, solver, ids, problem):
    """Images, and the seconds for one."""
    began = time.perf_counter()
    batches = [rows.tolist() for rows in torch.arange(len(ids)).split(BATCH)]
    images = [solve(prior, problem.rows(rows), solver, seed=0, ids=[ids[row] for row in rows]).x for rows in batches]
    return torch.cat(images), (time.perf_counter() - began) / len(ids)


def linear_task(data: Path, task: str, prior, baselines: Baselines, more_steps) -> dict[str, Result]:
    ids, truths, problem = measure(data, task, "test", IMAGES)
    true_features, first = features(truths), problem.rows(list(range(BATCH)))
    results = {}
    for steps in [Auto().steps, *more_steps]:
        x, seconds = restored(prior, Auto(steps=steps), ids, problem)
        name = AUTO if steps == Auto().steps else f"{AUTO}, {steps} steps"
        results[name] = Result(scores(x, truths, true_features), seconds)
    for name, method, count, steps in [(STOCK_DPS, "dps", DPS_IMAGES, 1000), (DIFFPIR, "diffpir", IMAGES, 100)]:
        # A step takes as long with any settings. These only have to keep it finite.
        settings = {"step_size": 0.2} if method == "dps" else {"regularisation": 2.0, "zeta": 1.0}
        baselines.run(method, first, steps=2, **settings)
        seconds = baselines.run(method, first, steps=TIMED_STEPS, **settings)[1] * steps / TIMED_STEPS / BATCH
        results[name] = Result(None, seconds)
        if found := baselines.tested(method, task, count):
            settings = ", ".join(f"{key} {value:g}" for key, value in found["settings"].items())
            note = ", images made in bf16" if found["precision"] == "bf16" else ""
            results[name] = Result(found["scores"], seconds, settings + note)
    return results


def other_task(data: Path, task: str, prior) -> dict[str, Result]:
    """Our DPS gets as many steps as fit in `auto`'s time, and the settings that do best on training images."""
    ids, truths, problem = measure(data, task, "test", DPS_IMAGES)
    x, seconds = restored(prior, Auto(), ids, problem)
    tuning_ids, tuning_truths, tuning = measure(data, task, "train", 2)
    steps = int(np.ceil(3 * seconds / restored(prior, DPS(steps=3, runs=1), ids, problem)[1]))

    def tuning_psnr(solver):
        images = restored(prior, solver, tuning_ids, tuning)[0]
        return -(_upright(task, images, tuning_truths) - tuning_truths).square().mean(dim=(1, 2, 3)).log().mean()

    choices = product({1, problem.operator.runs()}, (None, 0.5, 2))
    solver = max((DPS(steps=-(-steps // runs), runs=runs, step_size=size) for runs, size in choices), key=tuning_psnr)
    by_dps, dps_seconds = restored(prior, solver, ids, problem)
    true_features = features(truths)
    settings = f"{solver.runs} × {solver.steps} steps, step_size {solver.step_size or 'unset'}"
    return {
        AUTO: Result(scores(_upright(task, x, truths), truths, true_features), seconds),
        OUR_DPS: Result(scores(_upright(task, by_dps, truths), truths, true_features), dps_seconds, settings),
    }


def _upright(task, images, truths):
    """Phase retrieval cannot see a half turn, so every solver's image is turned if that brings it nearer."""
    turned = images.flip(2, 3)
    errors = [(each - truths).square().sum(dim=(1, 2, 3), keepdim=True) for each in (turned, images)]
    return torch.where(errors[0] < errors[1], turned, images).clamp(0, 1) if task == "phase retrieval" else images
