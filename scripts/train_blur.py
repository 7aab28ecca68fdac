"""Train the network that tells sharp, soft and shaken pictures apart: `python scripts/train_blur.py PHOTOS CACHE`.

PHOTOS is a folder of clean photographs. The surveys of their damaged copies are kept in the file CACHE. One core takes
about six minutes.
"""

import io
import math
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor

from pipeline.inverse.estimators.blur.kernels import length, soft_focus
from pipeline.inverse.estimators.blur.network import OWN_WIDTH, SHAKEN, SHARP, SOFT, WEIGHTS, BlurNetwork
from pipeline.inverse.estimators.blur.survey import View, survey
from pipeline.inverse.operators.blur import Blur
from pipeline.inverse.operators.drawn import MotionBlur

EXAMPLES, STEPS, BATCH = 14_000, 9_000, 64
LEAST_WIDTH = 0.53
"""Less blur than this counts as sharp."""


def log_uniform(random: Generator, low: float, high: float) -> float:
    return math.exp(random.uniform(math.log(low), math.log(high)))


def blurred(image: Tensor, kernel: Tensor) -> Tensor:
    return Blur()(image[None, None], {"kernel": kernel[None]})[0, 0]


def tremor(random: Generator, size: int) -> Tensor:
    """A hand's path, as a few slow oscillations. It is brightest where it turns back."""
    cycles = torch.from_numpy(random.uniform(0.2, 1, (2, 4, 1)) * np.arange(1, 5)[:, None] * random.uniform(0.4, 1.1))
    phases, sizes = (torch.from_numpy(each((2, 4, 1))) for each in (random.random, random.standard_normal))
    waves = (2 * math.pi * (cycles * torch.linspace(0, 1, 16 * size) + phases)).sin()
    path = (waves * sizes / torch.arange(1, 5)[:, None] ** 1.5).sum(dim=1).float()
    path -= path.mean(dim=1, keepdim=True)
    path = path * (size // 2) / path.abs().max() + size // 2
    rows, columns = (1 - (path[..., None] - torch.arange(size)).abs()).clamp_min(0)
    return rows.T @ columns / path.shape[1]


def shake(random: Generator, size: int) -> Tensor:
    """A camera's path, seen through a lens that is not quite sharp."""
    if random.random() < 0.6:
        path = tremor(random, size)
    else:
        path = MotionBlur(size=size, intensity=random.random()).draw((1, 1, 1), {}, random)["kernel"]
    return blurred(F.pad(path, (3, 3, 3, 3)), soft_focus(log_uniform(random, 0.25, 0.9), 0)).clamp_min(0)


def scene(photo: Image.Image, random: Generator) -> Tensor:
    """Nearly the whole photograph, since a small part may well be out of focus."""
    scale = min(random.uniform(230, 400) / math.sqrt(photo.width * photo.height), 1)
    if scale < 0.7:
        photo = photo.resize((round(scale * photo.width), round(scale * photo.height)), int(random.choice([1, 3, 4])))
    image = torch.from_numpy(np.array(photo)).float()[random.integers(22) :, random.integers(22) :] / 255
    image = image.rot90(int(random.integers(4))).flip([0] if random.random() < 0.5 else [])
    if random.random() < 0.4:
        image = blurred(image, soft_focus(random.uniform(0.3, 0.48), 0))
    return image.clamp_min(0) ** log_uniform(random, 0.7, 1.4)


def with_subject(sharp: Tensor, background: Tensor, random: Generator) -> Tensor:
    """A sharp ellipse, around a place with detail, in front of the blurred picture."""
    detail = F.avg_pool2d(sharp.diff(dim=0).square()[None], 32)[0]
    row, column = np.unravel_index(random.choice(detail.flatten().topk(4).indices.numpy()), detail.shape)
    down, across = (
        (torch.arange(side) - 32 * place - 16) / random.uniform(24, 90)
        for side, place in zip(sharp.shape, (row, column), strict=True)
    )
    return background.lerp(sharp, (6 * (1 - down[:, None].hypot(across))).clamp(0, 1))


def recorded(image: Tensor, random: Generator) -> Tensor:
    """As 8 bits, perhaps faded or overexposed, with noise or grain, and through JPEG."""
    gain = log_uniform(random, 0.35, 1.15) if random.random() < 0.4 else 1
    image = gain * image + random.uniform(0, max(0, 1 - gain))
    if random.random() < 0.85:
        noise = torch.from_numpy(random.standard_normal(image.shape, dtype=np.float32))
        if random.random() < 0.35:
            noise = blurred(noise, soft_focus(log_uniform(random, 0.4, 1.3), 0))
        image = image + noise * (log_uniform(random, 0.002, 0.05 if random.random() < 0.4 else 0.015) / noise.std())
    pixels = (255 * image).round().clamp(0, 255).byte().numpy()
    if random.random() < 0.3:
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=int(random.integers(60, 98)))
        pixels = np.array(Image.open(file))
    return torch.from_numpy(pixels)


def example(photo: Image.Image, random: Generator) -> tuple[Tensor, Tensor]:
    """A damaged picture, and its kind, width, share of disc, and length. A number that is unknown is NaN."""
    image, choice = scene(photo, random), random.random()
    if choice < 0.18:
        return recorded(image, random), torch.tensor([SHARP, 0, math.nan, math.nan])
    if choice < 0.7:
        width, disc = log_uniform(random, 0.35, 5 if random.random() < 0.4 else 2.8), random.uniform(-1.5, 2.5)
        disc = min(max(disc, 0), 1)
        kernel = soft_focus(width, disc)
        labels = [SOFT if length(kernel) > LEAST_WIDTH else SHARP, length(kernel), disc, math.nan]
    else:
        kernel = shake(random, 2 * round(log_uniform(random, 3, 24)) + 1)
        labels = [SHAKEN, math.nan, math.nan, length(kernel)]
    damaged = blurred(image, kernel)
    if random.random() < 0.15:
        damaged, labels = with_subject(image, damaged, random), [SHARP, math.nan, math.nan, math.nan]
    return recorded(damaged, random), torch.tensor(labels)


def examples(photos: list[Image.Image], count: int) -> dict[str, Tensor]:
    random, rows = np.random.default_rng(0), []
    for index in range(count):
        pixels, labels = example(photos[index % len(photos)], random)
        found = survey(View(pixels[None], None, None, torch.device("cpu")))
        assert found is not None
        rows.append((found.patches.half(), found.picture, labels))
    return dict(zip(("patches", "picture", "labels"), map(torch.stack, zip(*rows, strict=True)), strict=True))


def loss(output: Tensor, labels: Tensor) -> Tensor:
    """The width's is a Laplace likelihood, which forgives the photographs that were soft to begin with."""
    kind, width, disc, long = labels.nan_to_num(1).T
    error = (output[:, 3] - (width.square() + OWN_WIDTH**2).log() / 2).abs()
    terms = [
        2 * F.cross_entropy(output[:, :3], kind.long(), reduction="none"),
        error / output[:, 4].exp() + output[:, 4],
        F.binary_cross_entropy_with_logits(output[:, 5], disc, reduction="none"),
        (output[:, 6] - long.log()).abs(),
    ]
    return (torch.stack(terms, dim=1) * labels.isfinite()).sum(dim=1).mean()


def train(data: dict[str, Tensor]) -> BlurNetwork:
    torch.manual_seed(0)
    network, patches, picture = BlurNetwork(), data["patches"].float(), data["picture"]
    for scale, values in ((network.patch_scale, patches.flatten(0, 1)), (network.picture_scale, picture)):
        scale.copy_(torch.stack([values.mean(dim=0), values.std(dim=0) + 1e-3]))
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=STEPS, pct_start=0.1)
    for _ in range(STEPS):
        rows = torch.randint(len(patches), (BATCH,))
        # Leaving out patches and jittering what they share keeps the network from learning the photographs by heart.
        some = torch.randperm(patches.shape[1])[: 3 * patches.shape[1] // 4]
        common = picture[rows] + 0.3 * network.picture_scale[1] * torch.randn(BATCH, picture.shape[1])
        optimiser.zero_grad()
        loss(network(patches[rows][:, some], common), data["labels"][rows]).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 2)
        optimiser.step()
        schedule.step()
    return network


def main(folder: Path, cache: Path) -> None:
    if not cache.exists():
        photos = [Image.open(file).convert("L") for file in sorted(folder.rglob("*.webp"))]
        save_file(examples([each for each in photos if min(each.size) >= 160], EXAMPLES), cache)
    credit = "Trained on the photographs that pipeline/networks/photo/credits.csv credits."
    save_file(train(load_file(cache)).state_dict(), WEIGHTS, {"credit": credit})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
