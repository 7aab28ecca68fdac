"""builtin:photo, with default settings, against classic methods: python -m benchmarks.archive DATA

DATA holds kodak12/, bsds200/, cbsd68/, peers/ and levin09.npz.
Ours runs as a job, on files, and is told no noise level.
"""

import argparse
import math
import os
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import ray
import torch
from PIL import Image

from benchmarks.archive import baselines, ffdnet, large
from benchmarks.archive.jobs import restored, restored_by, start_ray
from benchmarks.archive.tasks import damage, psnr
from pipeline import load_prior
from pipeline.evaluation.metrics import mean_and_interval
from pipeline.inference.engine.worker import WorkerContext
from pipeline.inference.tasks.restore_image import ImageRestorer
from pipeline.inverse import windows
from pipeline.inverse.operators import Blur
from pipeline.inverse.solvers import Auto
from pipeline.networks.acceleration.optimise import optimise_for_inference

TARGETS = {
    "noise 15": 0,
    "noise 25": 0,
    "noise 50": 0,
    "grain": 0,
    "shake": 2,
    "blur": None,
    "upscale": 1.5,
    "missing": 1.5,
    "scratches": 0,
}
SPEED_UPS = {"shake": 5, "blur": 3, "upscale": 3, "missing": 3}
OTHER_PARTS = ("ffdnet", "filling", "speed", "clean", "tiles", "seams", "large")


def compare(task, photographs, data, kernels, folder):
    """Prints the task's row, and gives our mean PSNR and core-seconds."""
    results, seconds = restored(task, photographs, kernels, folder)
    ours = list(map(psnr, results, photographs.values()))
    method, theirs = baselines.scored(task, photographs, data, kernels)
    lead, (_, high) = mean_and_interval(np.subtract(ours, theirs))
    cells = task, method, f"{np.mean(theirs):.2f}", f"{np.mean(ours):.2f}", f"{lead:+.2f} ± {high - lead:.2f}"
    target = "" if TARGETS[task] is None else f"{TARGETS[task]:+}"
    print("|", " | ".join([*cells, target, f"{seconds:.1f}"]), "|", flush=True)
    return np.mean(ours), seconds


def against_released(checkout, ours, photographs, kernels, folder):
    print("| Task | Released PSNR | Ours | Its core-seconds | Times as fast | Target |\n" + "|---" * 6 + "|")
    for task in (each for each in SPEED_UPS if each in ours):
        results, seconds = restored_by(checkout, task, photographs, kernels, folder / task)
        theirs = np.mean(list(map(psnr, results, photographs.values())))
        cells = f"{theirs:.2f} | {ours[task][0]:.2f} | {seconds:.1f} | {seconds / ours[task][1]:.1f}"
        print(f"| {task} | {cells} | {SPEED_UPS[task]} |", flush=True)


def seams(photographs, kernels):
    """The least agreement between windows and none, on a mosaic that takes two windows each way."""
    clean, cpu, least = large.mosaic(photographs, 1100, 1400), torch.device("cpu"), math.inf
    context = WorkerContext(optimise_for_inference(load_prior("builtin:photo"), cpu), cpu, lambda fraction: None)
    for task in ("grain", "shake", "noise 15 and scratches"):
        damaged = damage(task, clean, 3, kernels)
        given = {} if damaged.kernel is None else {"kernel": damaged.kernel.astype(np.float32)}
        restorer = ImageRestorer(Auto(), Blur() if given else None, None, given, 1, 1, None, 0)
        y = damaged.pixels.transpose(2, 0, 1) / np.float32(255)
        arguments = "a", y, None if damaged.missing is None else ~damaged.missing, context
        with patch.object(windows, "SIDE", clean.shape[1]):
            whole = restorer(*arguments).pixels
        least = min(least, -10 * math.log10(np.square(restorer(*arguments).pixels - whole).mean()))
    return least


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="+", default=[*TARGETS, *OTHER_PARTS])
    parser.add_argument("--released", type=Path, help="a folder with the commit of format 1, to compare speeds with")
    parser.add_argument("--megapixels", type=int, nargs="+", choices=large.SIZES, default=list(large.SIZES))
    parser.add_argument("--keep", type=Path, help="a new folder for the damaged files and their copies, to look at")
    parser.add_argument("--baselines-only", action="store_true", help="record the baselines' scores, and stop")
    options = parser.parse_args()
    photographs = {path.name: np.asarray(Image.open(path)) for path in sorted(options.data.glob("kodak12/*.png"))}
    kernels, tasks = np.load(options.data / "levin09.npz"), [task for task in options.parts if task in TARGETS]
    for task in tasks:
        baselines.scored(task, photographs, options.data, kernels)
    if options.baselines_only:
        return
    if options.keep:
        options.keep.mkdir(parents=True)
    with nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        os.environ["SCOREPIPE_HOME"] = str(folder / "home")
        if "seams" in options.parts:
            print(f"Windows against none: {seams(list(photographs.values()), kernels):.1f} dB at least")
        if "ffdnet" in options.parts:
            ffdnet.compare(options.data)
        start_ray()
        print("| Task | Baseline | Its PSNR | Ours | Lead | Target | Our core-seconds an image |\n" + "|---" * 7 + "|")
        ours = {task: compare(task, photographs, options.data, kernels, folder / task) for task in tasks}
        if "filling" in options.parts:
            for noise in ("noise 15", "noise 2"):
                pair = f"{noise} and scratches", noise
                both, alone = (restored(each, photographs, kernels, folder / "filling" / each)[1] for each in pair)
                print(f"Scratches with {noise} take {both / alone:.2f} times as long as that noise alone", flush=True)
        if options.released:
            against_released(options.released, ours, photographs, kernels, folder / "released")
        if "speed" in options.parts:
            print(f"CBM3D: {baselines.cbm3d_seconds(next(iter(photographs.values()))):.1f} core-seconds an image")
        if "clean" in options.parts:
            scores = list(map(psnr, restored("clean", photographs, kernels, folder / "clean")[0], photographs.values()))
            print(f"Clean photographs: {min(scores):.1f} dB at least, {np.median(scores):.1f} in the median")
        if "tiles" in options.parts:
            some = dict(list(photographs.items())[:4])
            pair = (restored("noise 50", some, kernels, folder / str(tile), tile=tile)[0] for tile in (128, 1024))
            print(f"Tiles of 128 against none: {min(map(psnr, *pair)):.1f} dB at least")
        ray.shutdown()
        if "large" in options.parts:
            large.measure(list(photographs.values()), folder, options.megapixels)


if __name__ == "__main__":
    main()
