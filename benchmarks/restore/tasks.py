"""The images and their measurements, which every solver gets alike."""

from functools import cache
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch

from pipeline.data.images.codec import decode
from pipeline.diffusion.randomness import row_generator
from pipeline.inverse.noise import Gaussian, Poisson
from pipeline.inverse.operators import Operator
from pipeline.inverse.problem import Problem

SHAPE = (3, 32, 32)
NOISE = Gaussian(sigma=0.05)
LINEAR = {
    "downsample": ({"kind": "downsample", "factor": 2, "filter": "area"}, NOISE),
    "gaussian blur": ({"kind": "blur", "sigma": 1.5, "size": 9}, NOISE),
    "camera shake": ({"kind": "blur"}, NOISE),
    "missing pixels": ({"kind": "random_mask", "missing": 0.7}, NOISE),
    "missing box": ({"kind": "box_mask", "side": 0.5}, NOISE),
}
OTHERS = {
    "saturation": ("saturation", NOISE),
    "jpeg": ({"kind": "jpeg", "quality": 10}, Gaussian(sigma=0)),
    "poisson noise": ("identity", Poisson(peak=30)),
    "phase retrieval": ("fourier_magnitude", NOISE),
}


@cache
def images(data: Path, split: str) -> tuple[list[str], torch.Tensor]:
    """Paths and pixels: the first image of each class by path, then the second of each, and so on."""
    rows = pq.read_table(sorted((data / "cifar10").glob(f"{split}-*.parquet"))[0], columns=["image"])["image"]
    by_class = groupby(sorted(rows.to_pylist(), key=lambda row: row["path"]), lambda row: row["path"].split("/")[0])
    mixed = [row for turn in zip(*(list(group) for _, group in by_class), strict=False) for row in turn]
    return [row["path"] for row in mixed], torch.from_numpy(np.stack([decode(row["bytes"]) for row in mixed]))


def measure(data: Path, task, split: str, count: int) -> tuple[list[str], torch.Tensor, Problem]:
    """Ids, truths and measurements. `task` is a name, or an operator and a noise. Fewer rows are the first of more."""
    described, noise = (LINEAR | OTHERS)[task] if isinstance(task, str) else task
    operator, (ids, truths) = Operator.parse(described), (each[:count] for each in images(data, split))
    # Levin's smallest kernel, 13 pixels a side.
    given = {"kernel": torch.from_numpy(np.load(data / "levin09.npz")["k5"]).float()} if task == "camera shake" else {}
    ys, rows = [], []
    for name, truth in zip(ids, truths, strict=True):
        generator = row_generator(0, name, "degrade")
        rows.append({key: value[None] for key, value in operator.draw(SHAPE, given, generator).items()})
        ys.append(noise.corrupt(operator.simulate(truth[None], rows[-1]), generator))
    tensors = {key: torch.cat([row[key] for row in rows]) for key in rows[0]}
    return ids, truths, Problem(torch.cat(ys), operator.stored(), noise, tensors, SHAPE)


def for_peers(problem: Problem) -> dict:
    """A linear problem as plain tensors: each row's mask, or the matrix that acts on a channel."""
    if "mask" in problem.tensors:
        return {"y": problem.seen(problem.y), "sigma": problem.noise.sigma, "mask": problem.tensors["mask"][:, None]}
    pixels = SHAPE[1] * SHAPE[2]
    matrix = problem.rows([0] * pixels).predict(torch.eye(pixels).reshape(pixels, 1, *SHAPE[1:])).flatten(1).T
    return {"y": problem.y.flatten(2), "sigma": problem.noise.sigma, "matrix": matrix}
