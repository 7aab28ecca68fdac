"""CT from 32 views and MRI with 8 coils at 4-fold undersampling, against tuned total variation and our own DPS.

    python -m benchmarks.medical DATA/medical

It trains a prior for each, writes results.json and a picture of each, and exits with 1 if a target is missed.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean

import torch
from torch import Tensor

from benchmarks.medical.priors import trained
from benchmarks.medical.scans import SCANS
from benchmarks.medical.total_variation import total_variation
from pipeline import load_prior
from pipeline.data.images.codec import encode_png
from pipeline.evaluation.metrics import psnr, ssim
from pipeline.inverse.plain import plain_reconstruction
from pipeline.inverse.problem import Problem
from pipeline.inverse.solve import solve
from pipeline.inverse.solvers import DPS, Auto, Solver
from pipeline.networks.acceleration.optimise import optimise_for_inference
from pipeline.runtime.devices import reuse_freed_memory

GAIN_OVER_TV, TIMES_AS_FAST = 1.5, 10

Method = Callable[[Problem], Tensor]
Slice = tuple[Tensor, Problem]


def scored(method: Method, slices: list[Slice]) -> tuple[dict[str, list[float]], Tensor]:
    """Each slice's scores and CPU seconds, and the first image."""
    scores: dict[str, list[float]] = {"psnr": [], "ssim": [], "seconds": []}
    images = []
    for truth, problem in slices:
        began = time.process_time()
        images.append(method(problem)[0].clamp(0, 1))
        scores["seconds"].append(time.process_time() - began)
        for name, metric in (("psnr", psnr), ("ssim", ssim)):
            scores[name].append(metric(images[-1].numpy(), truth[0].numpy()))
    return scores, images[0]


def best(methods: dict[float | None, Method], slices: list[Slice]) -> float | None:
    """The setting with the highest mean PSNR."""
    if len(methods) == 1:
        return next(iter(methods))
    scores = {setting: mean(scored(method, slices)[0]["psnr"]) for setting, method in methods.items()}
    print("tuning:", scores, flush=True)
    return max(scores, key=scores.__getitem__)


@torch.no_grad()
def compare(name: str, options: argparse.Namespace) -> dict[str, dict]:
    scan, model = SCANS[name], options.prior or trained(name, options.data, options.output)
    prior = optimise_for_inference(load_prior(model), torch.device("cpu"), torch.float32)
    tune, test = ([scan.posed(options.data, index) for index in each] for each in (scan.tune, scan.test))

    def solved(solver: Solver, problem: Problem) -> Tensor:
        return solve(prior, problem, solver, seed=0, ids=[name]).x

    tv = {each: partial(total_variation, weight=each) for each in options.tv_weights}
    dps = {each or None: partial(solved, DPS(step_size=each or None)) for each in options.dps_step_sizes}
    settings = {"tv": best(tv, tune), "dps": best(dps, tune[:1])}
    methods = {
        "plain": (plain_reconstruction, test),
        "tv": (tv[settings["tv"]], test),
        "auto": (partial(solved, Auto()), test),
        "dps": (dps[settings["dps"]], test[: options.dps_slices]),
    }
    results, pictures = {}, [test[0][0][0]]
    for method, arguments in methods.items():
        scores, image = scored(*arguments)
        results[method], pictures = scores | {"setting": settings.get(method)}, [*pictures, image]
        print(name, method, results[method], flush=True)
    images = torch.cat(pictures, dim=2)
    errors = 0.5 + 5 * (images - pictures[0].repeat(1, 1, len(pictures)))
    (options.output / f"{name}.png").write_bytes(encode_png(torch.cat([images, errors.clamp(0, 1)], dim=1).numpy()))
    return results


def targets(results: dict[str, dict], dps_slices: int) -> dict[str, tuple[float, float]]:
    """What was measured, and the least that it should be."""
    auto, tv, dps = (results[method] for method in ("auto", "tv", "dps"))
    return {
        "dB over total variation": (mean(auto["psnr"]) - mean(tv["psnr"]), GAIN_OVER_TV),
        "dB over DPS": (mean(auto["psnr"][:dps_slices]) - mean(dps["psnr"]), 0),
        "times as fast as DPS": (mean(dps["seconds"]) / mean(auto["seconds"]), TIMES_AS_FAST),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with ct-head/ and mri-head/")
    parser.add_argument("--output", type=Path, default=Path("out/medical-benchmark"))
    parser.add_argument("--scans", nargs="+", choices=SCANS, default=list(SCANS))
    parser.add_argument("--prior", help="for one scan: a model that was trained on its training slices")
    parser.add_argument("--tv-weights", nargs="+", type=float, default=[2.5, 5, 10, 20, 40, 80], help="to choose from")
    parser.add_argument("--dps-step-sizes", nargs="+", type=float, default=[0], help="likewise. 0 is DPS's own rule")
    parser.add_argument("--dps-slices", type=int, default=1, help="how many of the test slices DPS gets")
    options = parser.parse_args()
    if options.prior and len(options.scans) > 1:
        parser.error("--prior is of one scan. Name it with --scans.")

    reuse_freed_memory()
    options.output.mkdir(parents=True, exist_ok=True)
    results, met = {name: compare(name, options) for name in options.scans}, []
    (options.output / "results.json").write_text(json.dumps(results, indent=2))
    for name, own in results.items():
        for target, (measured, least) in targets(own, options.dps_slices).items():
            met.append(measured >= least)
            print(f"{name}: {measured:.2f} {target}, against a target of {least:g}: {'met' if met[-1] else 'missed'}")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
