"""Does a conditional prior draw the class that is asked for?

Trains on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT licence; Debian's `dataset-fashion-mnist`) with the
`train` job, draws each class with the `sample` job, and lets a separately trained classifier name what was drawn.
Run it again and it resumes.

    python benchmarks/conditional.py [--data FOLDER] [--output FOLDER] [--steps N]
"""

import argparse
import gzip
import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from scipy.stats import binomtest
from torch import nn

import pipeline
from pipeline.data.images.codec import decode, encode_png
from pipeline.data.images.transforms import grid
from pipeline.runtime.cluster.connect import connect
from pipeline.runtime.console import quiet

CLASSES = ("t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")
SAMPLES, SHOWN = 50, 12
GUIDANCES = (1.0, 2.0)
TARGET = 0.8


def read_split(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    def values(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((folder / f"{split}-{name}.gz").read_bytes()), np.uint8, offset=header)

    images = values("images-idx3-ubyte", 16).reshape(-1, 1, 28, 28)
    return images.astype(np.float32) / 255, values("labels-idx1-ubyte", 8).astype(np.int64)


def train_judge(images: np.ndarray, labels: np.ndarray, epochs: int = 3, batch: int = 128) -> nn.Module:
    torch.manual_seed(0)
    judge = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, len(CLASSES))),
    )
    x, y = torch.from_numpy(images), torch.from_numpy(labels)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(x)).split(batch)]
    optimiser = torch.optim.Adam(judge.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=len(batches))
    for rows in batches:
        optimiser.zero_grad()
        nn.functional.cross_entropy(judge(x[rows]), y[rows]).backward()
        optimiser.step()
        schedule.step()
    return judge.eval().requires_grad_(False)


def named(judge: nn.Module, images: np.ndarray) -> np.ndarray:
    return torch.cat([judge(part).argmax(dim=1) for part in torch.from_numpy(images).split(500)]).numpy()


def draw(model: str, label: str, guidance: float, output: Path) -> np.ndarray:
    # Each class has noise of its own, so that all samples are independent.
    sampler, seed = {"kind": "heun"}, CLASSES.index(label)
    pipeline.sample(
        pipeline.SampleConfig(
            model=model, output=output, count=SAMPLES, label=label, guidance=guidance, sampler=sampler, seed=seed
        )
    )
    rows = pq.read_table(output / "results").sort_by("id")["image"].to_pylist()
    return np.stack([decode(row["bytes"]) for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--output", type=Path, default=Path("out/conditional"))
    parser.add_argument("--steps", type=int, default=4000)
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    os.environ["SCOREPIPE_HOME"] = str(options.output / "home")
    (images, labels), (test_images, test_labels) = read_split(options.data, "train"), read_split(options.data, "t10k")
    rows = {"image": [{"bytes": encode_png(each), "path": None} for each in images], "label": np.take(CLASSES, labels)}
    pq.write_table(pa.table(rows), options.output / "train.parquet", row_group_size=1000)

    with quiet(False), connect(False) as cluster:
        cluster.start({}, {}, ())
        trained = pipeline.train(
            pipeline.TrainConfig(
                input=options.output / "train.parquet",
                name="fashion",
                conditional=True,
                steps=options.steps,
                learning_rate=3e-3,
                network={"preset": "tiny"},
                sde={"kind": "edm"},
                workers=2,
            )
        )
        folder = options.output / trained.run
        drawn = {g: [draw(trained.model, name, g, folder / f"{name}-{g}") for name in CLASSES] for g in GUIDANCES}

    judge = train_judge(images, labels)
    figures = {"judge_accuracy": float((named(judge, test_images) == test_labels).mean()), "guidance": {}}
    for guidance, samples in drawn.items():
        hits = np.stack([named(judge, each) == label for label, each in enumerate(samples)])
        figures["guidance"][guidance] = {
            "share": hits.mean(),
            "interval": list(binomtest(int(hits.sum()), hits.size).proportion_ci(method="wilson")),
            "by_class": dict(zip(CLASSES, hits.mean(axis=1).tolist(), strict=True)),
            "meets_target": bool(hits.mean() >= TARGET),
        }
        picture = grid(np.concatenate([each[:SHOWN] for each in samples]), columns=SHOWN)
        (options.output / f"guidance-{guidance:g}.png").write_bytes(encode_png(picture.repeat(2, 1).repeat(2, 2)))
    print(trained, json.dumps(figures, indent=2), sep="\n")


if __name__ == "__main__":
    main()
