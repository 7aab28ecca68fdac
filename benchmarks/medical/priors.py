"""Each scan's prior, trained as in docs/ct.md."""

from pathlib import Path

import numpy as np

import pipeline
from benchmarks.medical.scans import SCANS

STEPS = 2500
RECIPE = {
    "patches": True,
    "size": 38,
    "network": {"widths": [32, 48, 64]},
    "batch_size": 12,
    "sde": {"log_mean": -2.5},
    "augment": {"flips": "all", "scale": [0.8, 1.25]},
    "previews": False,
    "workers": 1,
}


def trained(name: str, data: Path, output: Path) -> str:
    """The registered model. A second call finds the training done."""
    scan, folder = SCANS[name], output / f"{name}-slices"
    folder.mkdir(parents=True, exist_ok=True)
    low, high = scan.range
    for index in scan.train:
        image = low + (high - low) * scan.reduced(scan.full_size(data, index))
        np.save(folder / f"{index:02}.npy", image.astype(np.float32))
    pipeline.train(pipeline.TrainConfig(input=folder, name=f"medical-{name}", range=scan.range, steps=STEPS, **RECIPE))
    return f"models:/medical-{name}@champion"
