"""Train the dust detector on simulated scans, made from openly licensed photographs and real outlines of dust.

python -m scripts.train_dust DATA/open --steps 4750 --output first.safetensors
python -m scripts.train_dust DATA/open --start first.safetensors
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from pipeline.inverse.estimators.dust.network import WEIGHTS, DustNetwork
from scripts.dust.scans import Scans

SIDE, BATCH, CLEAN_SHARE = 80, 12, 0.25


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


def orthogonalised(update: Tensor) -> Tensor:
    """The Newton-Schulz step of Muon (Jordan et al., 2024). PyTorch's Muon takes no convolutions."""
    x = update.flatten(1) / (update.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x.reshape(update.shape)


def train(scans: Scans, steps: int, output: Path, start: Path | None) -> None:
    torch.manual_seed(0)
    network, random = DustNetwork().to(memory_format=torch.channels_last), scans.random
    torch.nn.init.constant_(network.last[-1].bias, -4)
    if start:
        network.load_state_dict(load_file(start))
    momenta = {each: torch.zeros_like(each) for each in network.parameters() if each.ndim == 4 and len(each) > 1}
    adam = torch.optim.Adam([each for each in network.parameters() if each not in momenta], betas=(0.9, 0.99))
    # Photographs that raise false alarms are shown more often.
    sizes, alarms = np.sqrt([photo.width * photo.height for photo in scans.photos]), np.full(len(scans.photos), 0.01)
    recent = []
    for step in range(1, steps + 1):
        # The statistics of so small a batch are noisy, so the last steps go without them.
        network.train(step < 0.5 * steps)
        chances = sizes * (alarms + 2 * alarms.mean())
        photos = random.choice(len(sizes), BATCH, p=chances / chances.sum())
        clean = round(CLEAN_SHARE * BATCH)
        pairs = [scans.scan(photo, damaged=index >= clean) for index, photo in enumerate(photos)]
        x, change = (torch.from_numpy(np.stack(each)).float() for each in zip(*pairs, strict=True))
        missed, false = losses(network(x), x, change[:, None])
        network.zero_grad()
        (missed + false).mean().backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1, error_if_nonfinite=True)
        rate = min(step / 50, 1.01 - step / steps)
        adam.param_groups[0]["lr"] = 0.002 * rate
        adam.step()
        with torch.no_grad():
            for weight, momentum in momenta.items():
                update = weight.grad.lerp(momentum.lerp_(weight.grad, 0.07), 0.93)
                weight.mul_(1 - 0.0004 * rate).sub_(orthogonalised(update), alpha=0.006 * rate)
        alarms[photos[:clean]] += 0.15 * (false[:clean].detach().numpy() - alarms[photos[:clean]])
        recent.append((missed.mean().item(), false.mean().item()))
        if step % 250 == 0 or step == steps:
            print(f"step {step}, {time.process_time():.0f} s: misses and false alarms {np.mean(recent, 0)}", flush=True)
            save_file({name: each.contiguous() for name, each in network.state_dict().items()}, output)
            recent.clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with photos/ and artefacts.parquet")
    parser.add_argument("--fonts", type=Path, default=Path("/usr/share/fonts"), help="a folder with TrueType fonts")
    parser.add_argument("--steps", type=int, default=6_500)
    parser.add_argument("--output", type=Path, default=WEIGHTS)
    parser.add_argument("--start", type=Path, help="weights to go on from")
    arguments = parser.parse_args()
    photos = sorted(arguments.data.glob("photos/*/*"))
    scans = Scans(photos, arguments.data / "artefacts.parquet", arguments.fonts, SIDE, seed=1, variety=10)
    train(scans, arguments.steps, arguments.output, arguments.start)


if __name__ == "__main__":
    main()
