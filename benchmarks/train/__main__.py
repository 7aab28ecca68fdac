"""Training's speed, recipe and memory: python -m benchmarks.train DATA, where DATA holds cifar10/."""

import argparse
import os
import tempfile
from pathlib import Path

import torch

from benchmarks.train import cost, footprint, recipe, speed

PARTS = ["one", "two", "recipe", "memory", "cost"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--minutes", type=float, default=20, help="of diffusers' recipe")
    parser.add_argument("--out", type=Path, default=Path("out/train-benchmark"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SCOREPIPE_HOME"] = f"{scratch}/home"
        actions = {
            "one": lambda: speed.against_bare(options.data, 1),
            "two": lambda: speed.against_bare(options.data, 2),
            "recipe": lambda: recipe.compare(options.data, 60 * options.minutes, options.out),
            "memory": lambda: footprint.measure(Path(scratch)),
            "cost": cost.count,
        }
        for part in options.parts:
            actions[part]()


if __name__ == "__main__":
    main()
