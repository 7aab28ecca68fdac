"""Train the network that measures noise, on simulated noise over clean photographs.

    python -m scripts.train_noise_network PHOTOGRAPHS SCRATCH

The shipped weights are of the 596 photographs that builtin:photo credits, and took eight minutes of one core.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor

from pipeline.inverse.estimators.noise_features import CELL, LEAST_POWER, TILE, Cells, cells_of, table_features
from pipeline.inverse.estimators.noise_network import QUANTILES, WEIGHTS, NoiseNetwork
from pipeline.inverse.noise import FREQUENCIES
from pipeline.inverse.spectrum import dct
from scripts.noise_simulator import SIDE, example

SHARD, HELD_OUT, BATCH = 2000, 600, 48
IMPORTANCE = torch.tensor([0.4, 0.8, 1.5, 1.5, 1.5, 1.2, 1, 0.7, 0.5, 0.4]) * torch.tensor([[1.6], [0.7], [0.7]])
"""An error in the middle frequencies of brightness costs the denoiser most."""


def tiles(image: Tensor) -> Tensor:
    return image.unfold(1, TILE, TILE).unfold(2, TILE, TILE).flatten(1, 2).movedim(1, 0).contiguous()


def simulate(photographs: list[Image.Image], seed: int) -> dict[str, Tensor]:
    """Each example's cells, and what its error really is."""
    random = np.random.default_rng(seed)
    rows: list[dict[str, Tensor]] = []
    chances = np.array([(each.width * each.height) ** 0.7 for each in photographs])
    frequencies = torch.arange(SIDE) * 8 / SIDE
    radius = frequencies[:, None].hypot(frequencies).flatten()
    bands = torch.tensor(np.stack([np.interp(radius, FREQUENCIES, each) for each in np.eye(len(FREQUENCIES))])).float()
    bands[:, radius < FREQUENCIES[0] / 2] = 0
    bands /= bands.sum(dim=1, keepdim=True)
    while len(rows) < SHARD:
        clean, noisy, steps = example(photographs[random.choice(len(chances), p=chances / chances.sum())], random)
        cells, error = cells_of(tiles(noisy)), 255 * (noisy - clean)
        if cells.counts.float().mean() < 0.25:
            continue
        local = F.avg_pool2d(tiles(error.square().mean(dim=0, keepdim=True)), CELL).flatten() + LEAST_POWER
        variance = local[cells.counts].mean()
        spectrum = dct(error[None])[0].square().flatten(1) @ bands.T * (variance / local.mean())
        truth = {"spectrum": spectrum + LEAST_POWER, "variance": variance, "local": local / variance}
        seen = cells._replace(features=cells.features.half())._asdict() | {"tables": table_features(steps)}
        rows.append(seen | {name: each.log() for name, each in truth.items()})
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def losses(network: NoiseNetwork, batch: dict[str, Tensor], mean: Tensor, whitening: Tensor) -> Tensor:
    cells = Cells(batch["features"].float(), batch["brightness"], batch["counts"])
    reading = network(cells, batch["tables"], (cells.features - mean) @ whitening)
    spectrum = (F.smooth_l1_loss(reading.spectrum, batch["spectrum"], reduction="none", beta=0.2) * IMPORTANCE).mean()
    short, quantiles = batch["variance"][:, None] - reading.variance, torch.tensor(QUANTILES)
    pinball = torch.maximum(quantiles * short, (quantiles - 1) * short).mean()
    local = F.smooth_l1_loss(reading.local, batch["local"], reduction="none", beta=0.5)
    return torch.stack([spectrum, 2 * pinball, (local * cells.counts).mean()])


def train(data: dict[str, Tensor], steps: int, output: Path) -> None:
    torch.manual_seed(0)
    network, sample = NoiseNetwork(), data["features"][:SHARD].flatten(0, 1).float()
    # The bands' powers rise and fall together, and their small differences are what tells.
    scale = sample.std(dim=0)
    values, vectors = torch.linalg.eigh(torch.corrcoef(sample.T))
    mean, whitening = sample.mean(dim=0), (vectors * (values + 0.05) ** -0.4) @ vectors.T / scale[:, None]
    optimiser = torch.optim.AdamW(network.parameters(), 2.5e-3, betas=(0.9, 0.98), weight_decay=0.08, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min((step + 1) / 100, 1 - step / steps))
    for step in range(1, steps + 1):
        rows = torch.randint(HELD_OUT, len(data["tables"]), (BATCH,))
        batch = {name: each[rows] for name, each in data.items()}
        # Leaving out cells saves time, and keeps the network from learning examples by heart.
        some = torch.randperm(batch["local"].shape[1])[:96]
        batch |= {name: batch[name][:, some] for name in (*Cells._fields, "local")}
        optimiser.zero_grad()
        loss = losses(network, batch, mean, whitening)
        loss.sum().backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
        optimiser.step()
        schedule.step()
        if step % 1000 == 0 or step == steps:
            with torch.no_grad():
                held = losses(network, {name: each[:HELD_OUT] for name, each in data.items()}, mean, whitening)
            print(f"step {step}: spectrum, variance and local losses {loss.detach()}, held out {held}", flush=True)
            stem = network.stem.weight.detach() @ whitening.T
            folded = {"stem.weight": stem, "stem.bias": network.stem.bias.detach() - stem @ mean}
            save_file({name: each.half() for name, each in network.state_dict().items()} | folded, output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path)
    parser.add_argument("scratch", type=Path, help="Simulated examples are kept here, and used again.")
    parser.add_argument("--shards", type=int, default=8, help=f"Each has {SHARD} examples.")
    parser.add_argument("--steps", type=int, default=7000)
    parser.add_argument("--output", type=Path, default=WEIGHTS)
    arguments = parser.parse_args()
    arguments.scratch.mkdir(parents=True, exist_ok=True)
    shards = [arguments.scratch / f"{seed}.safetensors" for seed in range(arguments.shards)]
    photographs: list[Image.Image] = []
    for seed, shard in enumerate(shards):
        if not shard.exists():
            files = sorted(arguments.photographs.rglob("*.webp"))
            photographs = photographs or [Image.open(each).convert("RGB") for each in files]
            save_file(simulate(photographs, seed), shard)
    parts = [load_file(each) for each in shards]
    train({name: torch.cat([each[name] for each in parts]) for name in parts[0]}, arguments.steps, arguments.output)


if __name__ == "__main__":
    main()
