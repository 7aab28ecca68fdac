"""The time that our defaults take to reach the denoising error of diffusers' recipe."""

import json
from functools import partial

import numpy as np
import torch

from benchmarks.train.bare import images_a_second
from benchmarks.train.common import held_out, history, train, training_images
from benchmarks.train.peer import learning_curve
from pipeline.runtime.devices import reuse_freed_memory
from pipeline.runtime.tracking import registry

RATES, TUNING_SHARE = (3e-3, 1e-2, 3e-2), 0.15
SHARES = (1 / 12, 1 / 6, 1 / 3, 1)
CPU = torch.device("cpu")


def compare(data, seconds, out):
    """Our rate decays to the run's end, so each length is a run of its own. They stop at the first that is as good."""
    reuse_freed_memory()
    images, score = training_images(data), partial(held_out(data, "test", slice(None, None, 4)).error, device=CPU)
    tuning, others = partial(held_out(data, "train", slice(128)).error, device=CPU), images[128:]
    tried = {rate: learning_curve(others, rate, TUNING_SHARE * seconds, tuning, 1)[-1][1] for rate in RATES}
    print("diffusers' recipe, by rate:", tried, flush=True)
    rate = min(tried, key=tried.get)
    curves = {f"diffusers' recipe, rate {rate:g}": (theirs := learning_curve(images, rate, seconds, score))}
    goal, speed = min(error for _, error in theirs), images_a_second(40)
    print(f"It reaches {goal:.5f} in {seconds} s.", flush=True)
    for share in SHARES:
        steps = round(0.95 * share * seconds * speed / 64)
        summary = train(data, steps=steps, checkpoint_every=max(1, steps // 4), previews=False)
        reported, times, _ = history(summary, "loss")
        pace = (times[-1] - times[0]) / (reported[-1] - reported[0])
        saved = [*range(steps // 4, steps - 3, steps // 4), steps]
        priors = (registry.pin(f"runs:/{summary.run_id}/step-{step}").prior for step in saved)
        curve = curves[f"ours, {steps:,} steps"] = list(zip(pace * np.array(saved), map(score, priors), strict=True))
        spent, error = curve[-1]
        print(f"Ours reaches {error:.5f} in {spent:.0f} s, which is {spent / seconds:.2f} of that time.", flush=True)
        if error <= goal:
            break
    (out / "curves.json").write_text(json.dumps(curves))
    plot(curves, goal, out / "learning-curves.png")


def plot(curves, goal, file):
    from matplotlib.figure import Figure

    figure = Figure((6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        seconds, errors = np.transpose(curve)
        axes.plot(seconds / 60, 1000 * errors, marker=".", label=name)
    axes.axhline(1000 * goal, color="grey", linestyle=":")
    axes.set(xlabel="minutes of training", ylabel="held-out denoising error × 1,000", ylim=(930 * goal, 1400 * goal))
    axes.legend()
    figure.savefig(file, dpi=110)
