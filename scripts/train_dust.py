"""Train the dust detector on simulated scans, made from openly licensed photographs and real outlines of dust.

python -m scripts.train_dust DATA/open
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

from pipeline.inverse.estimators.dust.network import WEIGHTS, DustNetwork
from pipeline.training.muon import Muon, hidden_matrices
from scripts.dust.scans import Scans

SIDE, BATCH, CLEAN_SHARE, POOL = 96, 12, 0.25, 6000
LEARNING_RATE = 0.002


def losses(logits: Tensor, scans: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
    """Cross-entropy for each scan: of damage that is missed, and of false alarms.

    A mistake costs more where it would change the picture more. The faint rim of a mark counts for little, and
    the inside of a wide one for less than a thin line.
    """
    grey = scans.mean(dim=1, keepdim=True)
    contrast = (grey - F.interpolate(F.avg_pool2d(grey, 4), scale_factor=4, mode="bilinear")).abs()
    damaged = (change >= 1).float()
    thin = 1.3 - 0.6 * F.conv2d(damaged, torch.full((1, 1, 5, 5), 1 / 25), padding=2)
    miss = damaged * thin * (0.8 * change).clamp_max(6)
    alarm = (1 - change).clamp_min(0) * (0.6 + 12 * contrast).clamp_max(3)
    # A few badly cracked scans would otherwise make up most of the gradient.
    share = 1 / (1 + 3 * miss.mean(dim=(1, 2, 3), keepdim=True))
    return (share * miss * F.softplus(-logits)).mean((1, 2, 3)), (share * alarm * F.softplus(logits)).mean((1, 2, 3))


class HardPlaces:
    """Few places in a photograph look like dust. Those that raised a false alarm are shown again."""

    def __init__(self, scans: Scans) -> None:
        self.scans, self.places, self.alarms = scans, [scans.place() for _ in range(POOL)], np.full(POOL, 1e-4)

    def draw(self, count: int) -> np.ndarray:
        """Indices of places. Half are new, and replace harmless ones."""
        random, chances = self.scans.random, np.sqrt(self.alarms)
        again = random.choice(POOL, count // 2, p=chances / chances.sum())
        some = random.choice(POOL, (count - len(again), 8), replace=False)
        new = some[np.arange(len(some)), self.alarms[some].argmin(axis=1)]
        for index in new:
            self.places[index], self.alarms[index] = self.scans.place(), 1e-4
        return random.permutation(np.r_[again, new])

    def note(self, indices: np.ndarray, logits: Tensor, change: Tensor) -> None:
        undamaged = F.max_pool2d(change, 4) < 0.05
        alarms = (F.softplus(F.max_pool2d(logits.detach(), 4)).square() * undamaged).mean(dim=(1, 2, 3))
        self.alarms[indices] += 0.6 * (alarms.clamp(1e-6, 0.1).numpy() - self.alarms[indices])


def train(scans: Scans, steps: int, output: Path) -> None:
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    network, hard = DustNetwork().to(memory_format=torch.channels_last), HardPlaces(scans)
    torch.nn.init.constant_(network.last.bias, -4)
    matrices = hidden_matrices(network)
    others = [each for each in network.parameters() if each not in set(matrices)]
    optimisers, recent = (Muon(matrices), torch.optim.Adam(others, betas=(0.9, 0.99), fused=True)), []
    for step in range(1, steps + 1):
        chosen = hard.draw(BATCH)
        pairs = [scans.scan(hard.places[each], index >= CLEAN_SHARE * BATCH) for index, each in enumerate(chosen)]
        x, change = (torch.from_numpy(np.stack(each)).float() for each in zip(*pairs, strict=True))
        missed, false = losses(logits := network(x), x, change[:, None])
        network.zero_grad()
        (missed + false).mean().backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5, error_if_nonfinite=True)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(step / 100, 1.005 - step / steps)
            optimiser.step()
        hard.note(chosen, logits, change[:, None])
        recent.append((missed.mean().item(), false.mean().item()))
        if step % 250 == 0 or step == steps:
            print(f"step {step}, {time.process_time():.0f} s: misses and false alarms {np.mean(recent, 0)}", flush=True)
            save_file({name: each.half().contiguous() for name, each in network.state_dict().items()}, output)
            recent.clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with photos/ and artefacts.parquet")
    parser.add_argument("--fonts", type=Path, default=Path("/usr/share/fonts"), help="a folder with TrueType fonts")
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--output", type=Path, default=WEIGHTS)
    arguments = parser.parse_args()
    photos = sorted(arguments.data.glob("photos/*/*"))
    scans = Scans(photos, arguments.data / "artefacts.parquet", arguments.fonts, SIDE, seed=1, variety=20)
    train(scans, arguments.steps, arguments.output)


if __name__ == "__main__":
    main()
