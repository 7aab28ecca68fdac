"""`repair=[fading]` on simulated dye loss, on real slides, and on pictures that only look faded."""

import numpy as np
from skimage.color import deltaE_ciede2000, rgb2lab

from benchmarks.repair.common import Row, read, restored

FADES = {
    "mild loss of cyan": ((0.75, 0.93, 0.9), (1, 1, 1), 0),
    "severe loss of cyan": ((0.45, 0.85, 0.7), (1, 0.95, 0.92), 0),
    "loss of magenta, with a yellow stain": ((0.85, 0.6, 0.8), (0.97, 0.93, 0.78), 0),
    "loss of yellow": ((0.85, 0.8, 0.55), (0.9, 0.9, 1), 0),
    "loss of all three, with cross-talk": ((0.55, 0.7, 0.62), (0.96, 0.9, 0.82), 0.15),
}
"""The share of each dye's density that is left, each channel's gain, and the cross-talk between the dyes."""
LOOKALIKES = {
    "candlelight": lambda x: x * (1, 0.72, 0.42),
    "low key": lambda x: 0.6 * x**1.6,
    "fog": lambda x: 0.5 * x + 0.4,
    "stained sepia": lambda x: stained((0.15, 0.09, 0.05) + (0.8, 0.8, 0.72) * grey(x) ** (0.85, 1, 1.2)),
    "cyanotype": lambda x: (0.04, 0.14, 0.33) + (0.87, 0.8, 0.62) * grey(x) ** (1.4, 1, 0.8),
}


def faded(x, left, gain, crosstalk):
    density = -np.log(x.clip(1 / 255))
    lost = density * np.subtract(1, left)
    return gain * np.exp((1 - crosstalk) * lost + crosstalk * lost.mean(axis=2, keepdims=True) - density)


def grey(x):
    return x.mean(axis=2, keepdims=True)


def stained(x):
    down, across = np.ogrid[0 : 1 : 1j * x.shape[0], 0 : 1 : 1j * x.shape[1]]
    return x * (1 - np.exp(-((down - 0.3) ** 2 + (across - 0.7) ** 2) / 0.05)[..., None] * (0.05, 0.14, 0.3))


def auto_levels(y, clipped):
    low, high = np.percentile(y, [clipped, 100 - clipped], axis=(0, 1))
    return (y - low) / (high - low)


def grey_world(y):
    return y * y.mean() / y.mean(axis=(0, 1))


def _stored(x):
    return (255 * x).round().clip(0, 255).astype(np.uint8)


def _thinned(levels):
    """Every fifth pixel each way gives the same means, far sooner."""
    return levels[::5, ::5] / 255


def _repaired(details):
    return "curves" in details.get("found", {}).get("fading", {})


def score(data):
    clean, slides = read(data / "kodak12"), read(data / "degraded" / "faded")
    scans = {f"{kind} {name}": _stored(faded(x / 255, *FADES[kind])) for kind in FADES for name, x in clean.items()}
    for kind, change in LOOKALIKES.items():
        scans |= {f"{kind} {name}": _stored(change(x[::2, ::2] / 255)) for name, x in clean.items()}
    others = {f"clean {name}": x for name, x in read(data / "cbsd68").items()}
    others |= {f"slide {name}": x for name, x in slides.items()}
    scans |= {f"{name}.png": x for name, x in others.items()}
    run = restored(scans, "repair=[fading]")

    def count(kind):
        chosen = [each for name, each in run.details.items() if name.startswith(kind)]
        return sum(map(_repaired, chosen)), len(chosen)

    def differences(kind, name):
        y, truth = _thinned(scans[f"{kind} {name}"]), rgb2lab(_thinned(clean[name]))
        levelled = (auto_levels(y, clipped) for clipped in (0.1, 0.5, 1))
        results = _thinned(run.pictures[f"{kind} {name}"]), y, grey_world(y), *levelled
        return [deltaE_ciede2000(rgb2lab(each.clip(0, 1)), truth).mean() for each in results]

    means = {kind: np.mean([differences(kind, name) for name in clean], axis=0) for kind in FADES}
    rows = []
    for kind, (ours, before, world, *levels) in (means | {"all five": np.mean(list(means.values()), axis=0)}).items():
        found = f"CIEDE2000 {ours:.1f}" + (", {} of {} repaired".format(*count(kind)) if kind in FADES else "")
        target = f"half of {before:.1f}; auto-levels {min(levels):.1f}; grey world {world:.1f}"
        rows.append(Row(f"fading: {kind}", found, target, bool(ours < min(before / 2, world, *levels))))
    for kind in LOOKALIKES:
        rows.append(Row(f"not faded: {kind}", "{} of {} changed".format(*count(kind)), "none", not count(kind)[0]))
    rows.append(Row("not faded: CBSD68", "{} of {} changed".format(*count("clean")), "–", None))
    return [*rows, Row("real faded slides", "{} of {} repaired".format(*count("slide")), "–", None)]
