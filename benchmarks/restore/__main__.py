"""Our solvers, DPS on stock diffusers and deepinv's DiffPIR, on the same measurements, prior and cores.

    python -m benchmarks.restore DATA --peer-python PATH

It writes results.md and quality.png, and exits with 1 if a target is missed. docs/results.md has the method.
"""

import argparse
import sys
from itertools import chain
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache

from benchmarks.restore import engine, quality, tables
from benchmarks.restore.baselines import Baselines
from benchmarks.restore.beyond import beyond_the_table
from benchmarks.restore.tasks import LINEAR, OTHERS
from pipeline import load_prior
from pipeline.networks.acceleration.optimise import optimise_for_inference
from pipeline.runtime.devices import TYPES, reuse_freed_memory

REPO = "google/ddpm-cifar10-32"
PARTS = ("linear", "others", "beyond", "like", "step", "job", "gpu")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with cifar10/{train,test}-*.parquet and levin09.npz")
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has deepinv and diffusers")
    parser.add_argument("--output", type=Path, default=Path("out/restore-benchmark"))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto", help="ours")
    parser.add_argument("--more-steps", nargs="*", type=int, default=[], help="other values of solver.steps to plot")
    parser.add_argument("--quick", action="store_true", help="make the baselines' missing images in bf16")
    parser.add_argument("--recorded-only", action="store_true", help="time the baselines, but make no missing images")
    options = parser.parse_args()

    reuse_freed_memory()
    prior = optimise_for_inference(load_prior(f"hf://{REPO}"), torch.device("cpu"), TYPES.get(options.precision))
    model = str(Path(try_to_load_from_cache(REPO, "config.json")).parent)
    data, parts = options.data, options.parts
    baselines = Baselines(data, options.output, model, options.peer_python, options.quick, options.recorded_only)
    results, others = {}, []

    def targets():
        return [*tables.quality_targets(results), *others]

    def save():
        """After each figure, so that a failure loses none before it."""
        page = (
            f"Ours ran in {prior.precision} on {torch.get_num_threads()} threads.\n\n{tables.results_table(results)}\n"
        )
        (options.output / "results.md").write_text(page + tables.targets_table(targets()))

    for task in LINEAR if "linear" in parts else []:
        results[task] = quality.linear_task(data, task, prior, baselines, options.more_steps)
        save()
    if results:
        tables.plot(results, options.output / "quality.png")
    for task in OTHERS if "others" in parts else []:
        results[task] = quality.other_task(data, task, prior)
        save()
    lazy = {
        "beyond": beyond_the_table(data, prior),
        "like": engine.like_for_like(data, model, prior),
        "step": engine.dps_step(data, model, baselines),
        "job": engine.ray_job(data, model, options.precision, prior),
        "gpu": engine.gpu(data, model),
    }
    for target in chain.from_iterable(rows for name, rows in lazy.items() if name in parts):
        others.append(target)
        save()
    save()
    print((options.output / "results.md").read_text())
    return int(any(met is False for *_, met in targets()))


if __name__ == "__main__":
    sys.exit(main())
