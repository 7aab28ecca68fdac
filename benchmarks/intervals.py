"""Do calibrated bounds cover what they promise, and are they narrower than one constant width that covers as many?

Crops of photographs are measured and restored once. Then the photographs are split at random, many times: half of them
calibrate, and the other half are scored. The raw spread, scaled in the same way, is scored for comparison.

    python -m benchmarks.intervals PHOTOS [--side N] [--crops N] [--samples N] [--steps N] [--level P]

The exit code is 1 if a task's mean coverage is off by more than 0.02, or if its bounds are not the narrower.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy import ndimage

import pipeline
from pipeline.inverse.intervals import Scaling, Scores, relative_width

SPLITS, TOLERANCE = 200, 0.02


def crops(folder: Path, side: int, each: int, generator: np.random.Generator) -> np.ndarray:
    """(photographs, each, 3, side, side), at half of the photographs' size."""
    found = []
    for file in sorted(each for each in folder.rglob("*") if each.suffix.lower() in Image.registered_extensions()):
        photograph = np.asarray(Image.open(file).convert("RGB").reduce(2)).transpose(2, 0, 1) / 255
        corners = generator.integers(np.array(photograph.shape[1:]) - side, size=(each, 2))
        found.append([photograph[:, top : top + side, left : left + side] for top, left in corners])
    return np.array(found)


def tasks(x: np.ndarray, generator: np.random.Generator) -> Iterator[tuple[str, np.ndarray, dict[str, Any]]]:
    """Each one's name, its measurement without noise, and its arguments."""
    yield "noise", x, {"noise": 0.1}
    blurred = ndimage.gaussian_filter(x, (0, 0, 1.5, 1.5), mode="mirror")
    yield "blur", blurred, {"operator": {"kind": "blur", "sigma": 1.5}, "noise": 0.02}
    yield "mask", x, {"tensors": [{"mask": generator.random(x.shape[2:]) < 0.5} for _ in x], "noise": 0.02}


def split_scores(
    x: np.ndarray, spread: np.ndarray, truth: np.ndarray, each: int, level: float, generator: np.random.Generator
) -> Iterator[tuple[float, float, float, float]]:
    """For each split: the coverage, the mean width, and that and the raw spread's over the constant width."""
    scores, error = list(map(Scores.of, x, spread, truth)), np.abs(x - truth)
    relative = np.array(list(map(relative_width, spread)))
    for _ in range(SPLITS):
        known, other = (
            half.ravel() for half in np.array_split(generator.permutation(np.arange(len(x)).reshape(-1, each)), 2)
        )
        half_width = Scaling.of([scores[row] for row in known], level).factor * relative[other]
        coverage = (error[other] <= half_width).mean()
        constant = np.quantile(error[other], coverage)
        raw = np.quantile(error[other] / spread[other], coverage) * spread[other].mean()
        yield coverage, 2 * half_width.mean(), half_width.mean() / constant, raw / constant


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, help="A folder of photographs that the prior was not trained on.")
    for name, default in {"side": 16, "crops": 2, "samples": 4, "steps": 3, "level": 0.9}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options, generator = parser.parse_args(), np.random.default_rng(0)
    truth = np.concatenate(crops(options.photos, options.side, options.crops, generator))
    print(f"{len(truth)} crops. Widths are over the constant width.")
    print("task   coverage  deviation  within  width   ours    raw")
    passed = True
    for name, clean, arguments in tasks(truth, generator):
        y = clean + generator.normal(0, arguments["noise"], clean.shape)
        result = pipeline.reconstruct(y, samples=options.samples, solver={"steps": options.steps}, **arguments)
        splits = split_scores(result.x, result.spread, truth, options.crops, options.level, generator)
        coverage, width, ours, raw = np.array(list(splits)).T
        within = (np.abs(coverage - options.level) <= TOLERANCE).mean()
        print(
            f"{name:7}{coverage.mean():8.1%}{coverage.std():11.1%}{within:8.0%}"
            f"{width.mean():7.3f}{ours.mean():7.2f}{raw.mean():7.2f}",
            flush=True,
        )
        passed &= abs(coverage.mean() - options.level) <= TOLERANCE and ours.mean() < 1
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
