"""The tables and the plot. A target is (of what, the aim, what was found, whether it is met or None if unknown)."""

import numpy as np

from benchmarks.restore.quality import AUTO, DIFFPIR, DPS_IMAGES, OUR_DPS, STOCK_DPS
from pipeline.evaluation.metrics import mean_and_interval


def _with_interval(values, digits, sign=""):
    mean, (low, _) = mean_and_interval(values)
    return f"{mean:{sign}.{digits}f} ± {mean - low:.{digits}f}"


def _table(header, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows]) + "\n"


def results_table(results):
    rows = []
    for task, solvers in results.items():
        for name, result in solvers.items():
            figures = ["not run", "", "", ""]
            if scores := result.scores:
                digits = {"psnr": 2, "ssim": 3, "distance": 3}
                figures = [str(len(scores["psnr"])), *(_with_interval(scores[key], digits[key]) for key in digits)]
            rows.append([task, ", ".join(filter(None, [name, result.settings])), *figures, f"{result.seconds:.3g}"])
    return _table(["Task", "Solver", "Images", "PSNR, dB", "SSIM", "Distance", "Seconds an image"], rows)


def targets_table(targets):
    verdicts = {True: "yes", False: "**no**", None: "–"}
    return _table(["Of", "Target", "Found", "Met"], [[*row[:3], verdicts[row[3]]] for row in targets])


def _paired(ours, theirs, name):
    return np.subtract(ours.scores[name][: len(theirs.scores[name])], theirs.scores[name])


def quality_targets(results):
    linear = {task: solvers for task, solvers in results.items() if STOCK_DPS in solvers}
    if linear:
        yield from _against_dps([(each[AUTO], each[STOCK_DPS]) for each in linear.values()])
    for task, solvers in results.items():
        ours, theirs = solvers[AUTO], solvers.get(DIFFPIR) or solvers[OUR_DPS]
        if theirs.scores is None:
            continue
        gain, farther = (_paired(ours, theirs, name) for name in ("psnr", "distance"))
        found, ratio = f"{_with_interval(gain, 2, '+')} dB", theirs.seconds / ours.seconds
        if task in linear:
            met = bool(ratio >= 5 and gain.mean() >= 0 >= farther.mean())
            found = f"{ratio:.1f}×, {found}, distance {_with_interval(farther, 3, '+')}"
            yield f"{task}, against {DIFFPIR}", "5× faster, no worse", found, met
        else:
            yield f"{task}, against {OUR_DPS} in the same time", "higher PSNR", found, bool(gain.mean() > 0)


def _against_dps(pairs):
    ratio = sum(theirs.seconds for _, theirs in pairs) / sum(ours.seconds for ours, _ in pairs)
    yield f"time, against {STOCK_DPS}", "100× faster", f"{ratio:.0f}×", ratio >= 100
    subject, aim = f"quality, against {STOCK_DPS}", "+1.5 dB, distance +5% at most"
    if not all(theirs.scores for _, theirs in pairs):
        yield subject, aim, "DPS has not run on every task", None
        return
    # The tasks share their images, so an image's mean over the tasks is the unit of the interval.
    gain = np.mean([_paired(*pair, "psnr") for pair in pairs], axis=0)
    ours, theirs = (np.mean([pair[side].mean("distance", DPS_IMAGES) for pair in pairs]) for side in (0, 1))
    found = f"{_with_interval(gain, 2, '+')} dB, distance {ours / theirs - 1:+.0%}"
    yield subject, aim, found, bool(gain.mean() >= 1.5 and ours <= 1.05 * theirs)


def plot(results, path):
    """Means over the linear tasks, on the images that every solver in it has restored."""
    from matplotlib.figure import Figure

    linear = [solvers for solvers in results.values() if STOCK_DPS in solvers]
    names = [name for name in linear[0] if all(each[name].scores for each in linear)]
    count = min(len(linear[0][name].scores["psnr"]) for name in names)
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    labels = {"psnr": "PSNR in dB (higher is better)", "distance": "DINOv2 distance (lower is better)"}
    for axes, (score, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        for name in names:
            seconds = np.mean([each[name].seconds for each in linear])
            value = np.mean([each[name].mean(score, count) for each in linear])
            axes.plot(seconds, value, "o", color="C0" if name.startswith(AUTO) else "C1")
            offset = (0, -14 if name.startswith(f"{AUTO},") else 6)
            axes.annotate(name.replace("`", ""), (seconds, value), offset, textcoords="offset points", ha="center")
        axes.set(xscale="log", xlabel="seconds an image", ylabel=label)
        axes.margins(0.2)
    figure.suptitle(f"{len(linear)} tasks, {count} CIFAR-10 test images each")
    figure.savefig(path, dpi=100)
