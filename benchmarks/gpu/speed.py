"""Our precision and compilation against eager fp32: python -m benchmarks.gpu.speed training|restoration

Each prints one line of JSON. They need no data: speed does not depend on it, and the images are scikit-image's.
"""

import argparse
import json
import time

import numpy as np
import torch
from skimage import data

from benchmarks.train.bare import WARM_UP, images_a_second
from pipeline import load_prior
from pipeline.inverse.noise import Gaussian
from pipeline.inverse.operators import Blur
from pipeline.inverse.problem import Problem
from pipeline.inverse.solve import solve
from pipeline.inverse.solvers import Auto
from pipeline.networks.acceleration.compilation import CompiledWhenBusy
from pipeline.networks.acceleration.optimise import optimise_for_inference, quickest_cuda_type, set_up_cuda

ROUNDS = 3
"""The last is timed. Those before it compile, and record the graphs."""


def training(device, precision, tiny=False):
    """With `tiny`, this and `restoration` are small and uncompiled, for a test that they run."""
    steps, preset, batch_size = (WARM_UP + 1, "tiny", 2) if tiny else (WARM_UP + 40, "base", 256)
    eager = images_a_second(steps, preset, batch_size, device)
    ours = images_a_second(steps, preset, batch_size, device, precision, compiled=not tiny)
    return f"{ours / eager:.2f}×: {ours:,.0f} images a second against {eager:,.0f}", ours >= 2.5 * eager


def restoration(device, precision, tiny=False):
    rows, side = (1, 16) if tiny else (16, 128)
    photograph = torch.from_numpy(data.astronaut()).permute(2, 0, 1) / 255
    truths = photograph.unfold(1, side, side).unfold(2, side, side).flatten(1, 2).transpose(0, 1)[:rows]
    blur, noise = Blur(sigma=1.5), Gaussian(sigma=0.02)
    y = noise.corrupt(blur(truths, {}), np.random.default_rng(0))
    problem, tuned = (
        Problem(y.to(device), blur, noise, {}, (3, side, side)),
        optimise_for_inference(load_prior("builtin:photo"), device, precision),
    )
    if not tiny:
        tuned.network = CompiledWhenBusy(tuned.network.network, seconds=0)
    found = []
    for prior in (load_prior("builtin:photo").to(device), tuned):
        for _ in range(ROUNDS):
            began = time.perf_counter()
            x = solve(prior, problem, Auto(), seed=0, ids=range(rows)).x.cpu()
            seconds = time.perf_counter() - began
        found.append((seconds, -10 * (x - truths).square().mean().log10().item()))
    ratio, change = found[0][0] / found[1][0], found[1][1] - found[0][1]
    return f"{ratio:.2f}×, {change:+.3f} dB: {found[1][0]:.2f} s for {rows} images", ratio >= 3 and abs(change) <= 0.05


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["training", "restoration"])
    part = training if parser.parse_args().part == "training" else restoration
    set_up_cuda()
    print(json.dumps(part(torch.device("cuda"), quickest_cuda_type())))


if __name__ == "__main__":
    main()
