"""What each choice of `auto` gains: python -m benchmarks.ablation DATA [WORD ...]

Each row switches one choice off, and restores the same measurements with and without it. Words select the rows whose
names contain one. DATA holds bsds200/ and cifar10/. No test image is used, so these figures may guide the constants.
"""

import argparse
import time
import timeit
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from benchmarks.archive.tasks import damage, scratches
from benchmarks.restore import scores, tasks
from pipeline import load_prior
from pipeline.evaluation.metrics import mean_and_interval, psnr
from pipeline.inference.engine.worker import WorkerContext
from pipeline.inference.tasks.restore_image import ImageRestorer
from pipeline.inverse.noise import Gaussian, Grain
from pipeline.inverse.operators import Downsample, Operator
from pipeline.inverse.problem import Problem
from pipeline.inverse.solve import solve
from pipeline.inverse.solvers import Auto
from pipeline.inverse.solvers.auto import constants
from pipeline.inverse.solvers.auto.plan import Planner
from pipeline.networks.acceleration.group_norm import FrozenGroupNorm
from pipeline.networks.acceleration.optimise import optimise_for_inference
from pipeline.runtime.devices import reuse_freed_memory

# The first edition takes only σ, as most priors do, so it gets the stages that are measured here.
PHOTO, HUB = "builtin:photo@1", "hf://google/ddpm-cifar10-32"
IMAGES, SIDE = 8, 128
GRAIN = Grain(sigma=0.06, spectrum=[[5.7, 4.3, 2.7, 1.4, 0.6, 0.2, 0.07, 0.02]] * 3)
BLUR, BOX = {"kind": "blur", "sigma": 1.5}, {"kind": "box_mask", "side": 0.3}
GROUP_NORM = "our gradient of group normalisation"
MISSING = {"kind": "random_mask", "missing": 0.7}


def constant(**values):
    return patch.multiple(constants, **values)


def method(name, value):
    return patch.object(Planner, name, lambda *_: value)


def without(stage):
    plan = Planner.plan

    def shortened(*arguments):
        whole = plan(*arguments)
        return replace(whole, stages=tuple(each for each in whole.stages if each.name != stage))

    return patch.object(Planner, "plan", shortened)


# The choice: the prior, the operator, the noise, and what switches the choice off.
# With no noise, the operator names a task of the archive benchmark, and the noise is estimated.
CHOICES = {
    "the denoiser for noise alone": (PHOTO, "identity", 0.1, method("_can_denoise", False)),
    "a self-ensemble of two": (PHOTO, "identity", 0.1, method("_passes", 1)),
    "unclipping": (PHOTO, "identity", 0.2, without("unclip")),
    "whitening grain": (PHOTO, "identity", GRAIN, patch.object(Grain, "is_white", True)),
    "a floor under grain": (PHOTO, "grain", None, constant(GRAIN_FLOOR=0.01)),
    "removing grain before blur": (PHOTO, BLUR, GRAIN, method("_denoises_first", False)),
    "denoising around scratches": (PHOTO, "scratches", 0.06, constant(FEW_MISSING=0)),
    "denoising around a box": (PHOTO, BOX, 0.06, constant(FEW_MISSING=0)),
    "all the steps where most is missing": (PHOTO, MISSING, 0.004, constant(FEW_MISSING=1)),
    "ADMM for holes": (PHOTO, "scratches", 0.004, constant(NEARLY_EXACT_NOISE=-1)),
    "ADMM for enlarging": (PHOTO, "upscale", None, constant(NEARLY_EXACT_NOISE=-1)),
    "ADMM only for little noise": (PHOTO, MISSING, 0.06, constant(NEARLY_EXACT_NOISE=1)),
    "ADMM's doubled steps for holes": (PHOTO, MISSING, 0.004, constant(ADMM_HOLES_STEPS_FACTOR=1)),
    "ADMM's added noise": (PHOTO, MISSING, 0.004, constant(ADMM_ADDED_NOISE=0)),
    "ADMM's averaging": (PHOTO, MISSING, 0.004, constant(ADMM_AVERAGED=0)),
    "ADMM's loose inner solves": (PHOTO, MISSING, 0.004, constant(ADMM_TOLERANCE=1e-3)),
    "the cap on the first power": (PHOTO, "jpeg", 0, constant(MAX_START_POWER=1e6)),
    "no sharpening with a small prior": (PHOTO, BLUR, 0.05, constant(SHARPENING_PARAMETERS=0)),
    "a dark start": (PHOTO, {"kind": "saturation", "gain": 4}, 0.05, constant(DARK_START=0.5)),
    "sharpening": (HUB, BLUR, 0.05, constant(SHARPENING_PARAMETERS=1e12)),
    "sharpening's excess noise": (HUB, BLUR, 0.05, constant(DETAIL_EXCESS_NOISE=1)),
    "sharpening holds what y determines": (HUB, BLUR, 0.05, constant(DETAIL_HELD_SIGMA=1e-4)),
    "sharpening holds coarse shapes": (HUB, BOX, 0.05, constant(DETAIL_COARSE_SIGMA=1e4)),
    "sharpening ends on y": (HUB, BOX, 0.05, method("_sigma_of_y", None)),
    "no invented detail for faint noise": (HUB, {"kind": "blur", "sigma": 0.5}, 0.001, constant(FAINT_NOISE=0)),
    "less noise in the last faint step": (HUB, {"kind": "blur", "sigma": 0.5}, 0.001, constant(FAINT_LAST_NOISE=1)),
    "RAAR for phase retrieval": (PHOTO, "fourier_magnitude", 0.02, constant(RAAR_STARTS=1, RAAR_REFLECTIONS=0)),
}


@cache
def optimised(model):
    return optimise_for_inference(load_prior(model), torch.device("cpu"))


def measure(data, model, described, noise):
    """The truths and their measurements. Those for `builtin:photo` are clipped and rounded, as a file's are."""
    noise = noise if isinstance(noise, Gaussian) else Gaussian(sigma=noise)
    if model == HUB:
        return tasks.measure(data, (described, noise), "train", IMAGES)[1:]
    files, random = sorted((data / "bsds200").glob("*.jpg"))[:IMAGES], np.random.default_rng(0)
    side = 32 if described == "fourier_magnitude" else SIDE
    crops = [np.asarray(Image.open(file).crop((96, 96, 224, 224)).reduce(SIDE // side)) for file in files]
    truths = torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2) / 255
    operator = Operator.parse("mask" if described == "scratches" else described)
    rows = [operator.draw((3, side, side), {}, random) for _ in files]
    if described == "scratches":
        rows = [{"mask": torch.from_numpy(~scratches(side, side, random)).float()} for _ in files]
    tensors = {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
    y = noise.corrupt(operator.simulate(truths, tensors), random)
    y = y if described == "fourier_magnitude" else (255 * y.clamp(0, 1)).round() / 255
    return truths, Problem(y, operator.stored(), noise, tensors, (3, side, side))


def scored_as_files(data, task):
    context, found = WorkerContext(optimised(PHOTO), torch.device("cpu"), lambda fraction: None), []
    restorer = ImageRestorer(Auto(), Downsample() if task == "upscale" else None, None, {}, 1, 1, None, 0)
    began = time.perf_counter()
    for index, file in enumerate(sorted((data / "bsds200").glob("*.jpg"))[:IMAGES]):
        clean = np.asarray(Image.open(file).crop((32, 32, 288, 288)))
        damaged = damage(task, clean, index, None)
        y, observed = damaged.pixels.transpose(2, 0, 1) / np.float32(255), damaged.missing
        x = restorer(file.name, y, None if observed is None else ~observed, context).pixels
        found.append(psnr(x, clean.transpose(2, 0, 1) / 255))
    return np.array(found), None, time.perf_counter() - began


def scored(data, model, operator, noise):
    """Each image's PSNR, its perceptual distance for the Hub's prior, and the seconds for all."""
    if noise is None:
        return scored_as_files(data, operator)
    truths, problem = measure(data, model, operator, noise)
    prior, began = optimised(model), time.perf_counter()
    x = solve(prior, problem, Auto(), seed=0, ids=range(IMAGES)).x.clamp(0, 1)
    seconds = time.perf_counter() - began
    faces = [x, x.flip(2, 3)] if problem.operator.is_modulus() else [x]
    found = np.max([list(map(psnr, each.numpy(), truths.numpy())) for each in faces], axis=0)
    distance = 1 - torch.cosine_similarity(scores.features(x), scores.features(truths)) if model == HUB else None
    return found, distance, seconds


def group_norm_time():
    """The time of our group normalisation with its gradient, over torch's, in bf16 at a size of the Hub's prior."""
    x = torch.randn(IMAGES, 128, 32, 32).bfloat16().contiguous(memory_format=torch.channels_last).requires_grad_()

    def seconds(kind):
        layer = kind(32, 128).requires_grad_(False)
        return min(timeit.repeat(lambda: torch.autograd.grad(layer(x), x, x), number=20))

    return seconds(FrozenGroupNorm) / seconds(torch.nn.GroupNorm)


def gain(ours, others, digits):
    mean, (low, _) = mean_and_interval((ours - others).tolist())
    return f"{mean:+.{digits}f} ± {mean - low:.{digits}f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("words", nargs="*", default=[""])
    reuse_freed_memory()
    options, with_all = parser.parse_args(), {}
    print("| Choice | PSNR, dB | Distance | Time |\n" + "|---" * 4 + "|")
    for name, (model, operator, noise, switched_off) in CHOICES.items():
        if not any(word in name for word in options.words):
            continue
        if (task := str((model, operator, noise))) not in with_all:
            with_all[task] = scored(options.data, model, operator, noise)
        with switched_off:
            ours, others = with_all[task], scored(options.data, model, operator, noise)
        distance = gain(ours[1], others[1], 3) if model == HUB else ""
        print(f"| {name} | {gain(ours[0], others[0], 2)} | {distance} | {ours[2] / others[2]:.2f}× |", flush=True)
    if any(word in GROUP_NORM for word in options.words):
        print(f"| {GROUP_NORM} | | | {group_norm_time():.2f}× |")


if __name__ == "__main__":
    main()
