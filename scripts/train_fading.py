"""Train the network that finds faded dyes: python scripts/train_fading.py PHOTOS WEIGHTS

PHOTOS is a folder of clean photographs. Parts of them are relit, and then left sound, faded, or printed in monochrome.
It takes two or three minutes on one core.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor

from pipeline.inverse.estimators.fading.features import describe
from pipeline.inverse.estimators.fading.network import FADED, MONOCHROME, SOUND, FadingNetwork
from pipeline.inverse.estimators.fading.sample import TILES, Thumbnail, is_clipped, thumbnail, tile_extremes

NEIGHBOURS, SCORED, BATCH = 512, 24, 64
"""The pairs of pixels in an example, the pixels on which its curves are scored, and the examples made at a time."""
GRID = (np.indices((TILES, TILES), np.float32).reshape(2, -1) + 0.5) / TILES
PAIRS = NEIGHBOURS + TILES**2
KINDS = (SOUND, FADED, MONOCHROME, FADED, SOUND, FADED)
LUMA = np.array([[0.3, 0.59, 0.11]], np.float32)
YELLOW, BLUE, RED = np.array([[[0], [0.4], [1]], [[-1], [0], [1]], [[1], [0], [0]]], np.float32)
"""The density of a yellow stain or filter in each channel, the direction from red to blue, and red alone."""


class Simulation:
    """Batches of pixels (BATCH, 3, 2 × PAIRS) in sRGB, whose second half are paired with the first.

    The first pairs are neighbours. The others are the least and the greatest values of the tiles.
    """

    def __init__(self, thumbnails: list[Thumbnail], seed: int = 0) -> None:
        photos = [each.colours for each in thumbnails]
        self.tiles = np.stack([tile_extremes(each.extremes, each.usable) for each in thumbnails])
        self.random = np.random.default_rng(seed)
        self.pixels = np.concatenate([each.reshape(3, -1) for each in photos], axis=1)
        self.shapes = np.array([each.shape[1:] for each in photos])
        self.starts = np.cumsum(self.shapes.prod(axis=1)) - self.shapes.prod(axis=1)
        self.coloured = np.flatnonzero([np.abs(each - each.mean(axis=0)).mean() > 0.008 for each in photos])

    def between(self, low: float, high: float, channels: int = 1) -> np.ndarray:
        return self.random.uniform(low, high, (BATCH, channels, 1)).astype(np.float32)

    def some(self, share: float | np.ndarray) -> np.ndarray:
        return (self.between(0, 1) < share).astype(np.float32)

    def crops(self, close: float) -> tuple[np.ndarray, np.ndarray]:
        """Pixels of a part of a photograph, and their places (BATCH, 2, PAIRS) on [0, 1]. A share are `close`."""
        chosen = self.random.choice(self.coloured, BATCH)
        places = self.random.random((BATCH, 2, PAIRS), np.float32)
        places[..., NEIGHBOURS:] = GRID
        size = np.minimum(self.between(0.55, 1.3, 2), 1) * (1 - 0.5 * self.some(close))
        within = self.between(0, 1, 2) * (1 - size) + size * places
        at = within * (self.shapes[chosen, :, None] - 2)
        width = self.shapes[chosen, 1:]
        first = self.starts[chosen, None] + at[:, 0].astype(int) * width + at[:, 1].astype(int)
        second = first + np.where(np.arange(PAIRS) % 2, width, 1) * self.random.integers(1, 3, (BATCH, 1))
        x = self.pixels.take(np.stack([first, second], axis=1), axis=1).transpose(1, 0, 2, 3).copy()
        rows, columns = (within[..., NEIGHBOURS:] * TILES).astype(int).transpose(1, 0, 2)
        extremes = np.take_along_axis(self.tiles[chosen], (rows * TILES + columns)[:, None, None], axis=3)
        softness = (self.some(0.5) * self.between(0, 0.25))[..., None]
        x[..., NEIGHBOURS:] = extremes + softness * (x[..., NEIGHBOURS:] - extremes)
        return x.reshape(BATCH, 3, -1), places

    def scenes(self, close: float) -> tuple[np.ndarray, np.ndarray]:
        """Crops as another camera or film might have taken them. Some are joined with a second, for variety."""
        x, places = self.crops(close)
        joined = np.tile(places[:, :1] < self.some(0.45) * self.between(0.03, 0.5), 2)
        x = np.where(joined, np.roll(x, 1, axis=0), x)
        grey = LUMA @ x
        turned = self.some(0.5) * self.between(-0.3, 0.3) * (np.roll(x, 1, axis=1) - np.roll(x, -1, axis=1))
        x = (grey + self.between(0.7, 1.35) * (x - grey + turned)).clip(1e-4, 1)
        x += self.between(-0.6, 0.8) * x * (1 - x) * (x - 0.5)
        # The photographs are digital. Scans of sound film (those of BSDS500) are darker, with yellower whites and
        # paler, greener blacks.
        film = self.some(0.75)
        power = self.between(0.975, 1.025, 3) + film * (0.14 + self.between(-0.05, 0.05, 3) + 0.03 * RED)
        x = x ** (self.between(0.85, 1.15) * power)
        x *= self.between(0.95, 1.15) * self.between(0.96, 1.04, 3) - film * self.some(0.2) * self.between(0, 0.3)
        x *= 1 - film * self.between(-0.04, 0.17) * (BLUE > 0)
        flare = np.maximum(film, self.some(0.4)) * (self.between(0, 0.09) + self.between(-0.012, 0.012, 3))
        flare += film * (0.01 - self.between(-0.01, 0.04, 3) * np.abs(BLUE))
        return (flare + (1 - flare) * x).clip(1e-4, 1), places

    def relit(self, x: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Some by sunset or candle, at dusk, under leaves, in low key or in fog. None of that is damage."""
        x = x + self.some(0.08) * (self.sunset(x, places) - x)
        warmth = self.some(0.2) * self.between(-0.1, 1.1)
        tint = YELLOW * warmth * self.between(0.7, 1.3, 3)
        film = self.some(0.3) * (warmth == 0)
        x = x ** (1 + film * self.between(-0.05, 0.05, 3))
        light = np.exp(-tint - film * self.between(0, 1) * (self.between(0, 0.14, 3) + 0.15 * YELLOW))
        x = x * light / light.max(axis=1, keepdims=True) * (1 + 0.15 * np.abs(warmth) * self.between(0, 1))
        # Fur, skin, brick or wood may fill the frame, and then nothing in it is white, though its shadows are black.
        brown = self.some(0.12) * (warmth == 0)
        black = brown * self.between(0.6, 1) * x.min(axis=(1, 2), keepdims=True)
        x += brown * self.between(0, 0.7) * (LUMA @ x - x)
        x = ((x - black) / (1 - black)).clip(0) ** (1 + brown * self.between(0, 0.45) * (1 + BLUE) / 2)
        x *= 1 - brown * (self.between(0, 0.25) + self.between(0, 0.18) * (1 - RED))
        dark = self.some(0.08) * (1 - brown)
        # A scanner's colour matrix drives blue, and less often red, below zero in warm or green shadows.
        crushed = self.some(0.3) * (1 - dark) * self.between(0, 0.13, 3) * (np.abs(BLUE) - 0.55 * RED)
        x = (x - crushed * (1 - x)).clip(0)
        x = x ** (1 + dark * self.between(0, 1.2)) * (1 - dark * self.between(0, 0.55))
        fog = self.some(0.1) * (1 - dark - brown) * (warmth == 0) * self.between(0.1, 0.7)
        air = self.between(0.6, 0.92) * (1 + self.between(-0.025, 0.05) * BLUE)
        return (x + fog * (air - x)).clip(0, 1)

    def sunset(self, x: np.ndarray, places: np.ndarray) -> np.ndarray:
        """The scene in shadow, under a sky that is orange or pink at the horizon, with its texture for clouds."""
        height, horizon = np.tile(places[:, 1:], 2), self.between(0.1, 0.7)
        glow = np.concatenate([self.between(0.8, 1.1), self.between(0.35, 0.85), self.between(0.05, 0.6)], axis=1)
        zenith = self.between(0.25, 0.75) * (1 + self.between(-0.6, 0.6) * BLUE + self.between(-0.15, 0.1, 3))
        sky = (glow + (zenith - glow) * (height - horizon) / (1 - horizon)) * (1 - self.between(0, 0.7) * (LUMA @ x))
        ground = x * self.between(0.1, 0.7) * (glow + zenith) / 2 + self.between(0, 0.1) * zenith
        return np.where(height > horizon, sky, ground).clip(1e-4, 1)

    def faded(self, x: np.ndarray) -> np.ndarray:
        """Each dye loses a share of its density, which is a power, and a stain adds to it, which is a gain."""
        worst = self.random.choice(3, (BATCH, 1, 1), p=(0.5, 0.25, 0.25)) == np.arange(3)[:, None]
        loss = self.between(0.12, 0.68) * np.where(worst, np.float32(1), self.between(0, 0.85, 3))
        floor = self.some(0.5) * self.between(0, 0.04)
        density = -np.log((floor + (1 - floor) * x).clip(0.004, 1))
        overlap = self.random.dirichlet([2] * 3, (BATCH, 3)).astype(np.float32)
        density += self.some(0.3) * self.between(0, 0.25) * (overlap @ density - density)
        y = np.exp(-density * (1 - loss + self.some(0.15) * self.between(0, 0.4)))
        veiled = self.some(0.15) * self.between(0.3, 1)
        y += veiled * (x + 0.7 * loss * (1 - x) - y)
        yellowing = self.some(0.4) * self.between(0, 0.2) * YELLOW
        y *= np.exp(-yellowing - self.some(0.6) * self.between(0.2, 1) * self.between(0, 0.35, 3))
        return y

    def scanned(self, y: np.ndarray, dense: np.ndarray, adjusted: float | np.ndarray = 0) -> np.ndarray:
        """A scanner may expose a dense slide too little, raise saturation, and set black for all channels or each."""
        y = y * np.exp(-dense * (self.between(0.1, 0.75) + self.between(0, 1) * self.between(0, 0.4, 3)))
        y += self.some(0.1 + 0.3 * dense + adjusted / 2) * self.between(0, 0.7) * (y - LUMA @ y)
        y = y.clip(0, 1)
        darkest = y[..., :NEIGHBOURS].min(axis=2, keepdims=True)
        common = darkest.min(axis=1, keepdims=True)
        black = self.between(0.3, 1.1) * (common + self.some(0.4) * (darkest - common)) + self.between(-0.03, 0.08, 3)
        black *= self.some(0.2 + 0.2 * dense + adjusted)
        return ((y - black) / (1 - black) * (1 + self.some(0.1) * self.between(0, 0.2))).clip(0, 1)

    def exposed(self, x: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """A dense slide does not tell how bright its scene was, so it is taken to have been well exposed."""
        brightest = np.sort((LUMA @ x)[..., :NEIGHBOURS])[..., -6:-5]
        return (x * np.maximum(chosen * self.between(0.88, 0.98) / brightest, 1)).clip(0, 1)

    def toned(self, x: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Monochrome prints, mostly sepia or cyanotype, with silvering, stains, cracks and part of a mount."""
        hue = BLUE * self.between(-0.5, 1) + self.between(-0.2, 0.2, 3)
        grey = LUMA @ x
        # A little of the scene's colour stands for silvering and tarnish, which also follow the picture's outlines.
        tarnish = self.some(0.5) * self.between(-0.2, 0.2) * (x - grey)
        split = self.between(0, 0.02) * self.between(-1, 1, 3) * np.sin(self.between(4, 14) * grey + self.between(0, 6))
        y = (grey + tarnish + split).clip(0.001, 1) ** np.exp(hue * self.between(0, 1) + self.between(-0.4, 0.3))
        black = self.between(0, 0.35) * np.exp(-hue * self.between(0, 1))
        paper = np.exp(-hue * self.between(0, 1) ** 2) + self.between(-0.03, 0.03, 3)
        paper *= self.between(0.7, 1) / paper.max(axis=1, keepdims=True)
        y = black + (paper - black) * y
        for _ in range(3):
            distance = ((places - self.between(0, 1, 2)) ** 2).sum(axis=1, keepdims=True) / self.between(0.05, 0.5) ** 2
            blot = np.tile(np.exp(-np.minimum(distance ** self.between(1, 4), 20)), 2)
            colour = (0.25 + 0.75 * YELLOW) * self.between(-0.15, 0.45) + self.between(-0.05, 0.05, 3)
            y *= 1 - self.some(0.5) * blot * colour
        specks = self.random.random((2, BATCH, 1, 2 * PAIRS), np.float32)
        cracks, foxing = (np.maximum(1 - each / self.between(0.01, 0.2), 0) * self.some(0.35) for each in specks)
        y += cracks * self.between(0.3, 1) * (self.between(0.7, 1) - self.between(0, 0.3) * YELLOW - y)
        y *= 1 - foxing * self.between(0, 0.4) * (0.25 + 0.75 * YELLOW)
        y += self.between(0, 1) ** 2 * 0.03 * (self.random.random(y.shape, np.float32) - 0.5)
        mount = np.tile(places[:, :1] < self.some(0.25) * self.between(0, 0.4), 2)
        return np.where(mount, self.between(0.2, 0.9) + self.between(0, 0.4) * self.between(-1, 1, 3), y)

    def finished(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Neighbours and extremes with grain, and some with dust. Clipped pairs give way to others, as in `sample`."""
        pairs, extremes = np.split(y.reshape(BATCH, 3, 2, PAIRS), [NEIGHBOURS], axis=3)
        grain = (0.002 + 0.025 * self.between(0, 1) ** 3)[..., None]
        pairs = pairs + grain * (self.random.random(pairs.shape, np.float32) - 0.5) * (
            (pairs > 0.001) & (pairs < 0.999)
        )
        marked = np.arange(NEIGHBOURS)[::-1] < NEIGHBOURS * self.some(0.06) * self.between(0, 0.012)
        mark = (self.between(-0.5, 1.5) + self.between(-0.1, 0.1, 3))[..., None]
        pairs = np.where(marked[:, :, None], mark, pairs).clip(0, 1)
        for each in pairs:
            if 0 < len(kept := np.flatnonzero(~is_clipped(each).any(axis=0))) < NEIGHBOURS:
                each[:] = each[:, :, np.resize(kept, NEIGHBOURS)]
        # Grain, sharpening and JPEG's ringing all push the extremes outwards.
        outwards = np.array([[-1], [1]], np.float32)
        ringing = (self.some(0.3) * self.between(0, 0.07) * self.between(0.7, 1, 3))[..., None]
        extremes = extremes + outwards * (grain + ringing) * self.random.random(extremes.shape, np.float32)
        # Dust is dark on a slide, and light on a print.
        dusty = np.stack([self.some(share) * self.between(0, 1) ** 3 for share in (0.18, 0.12)], axis=2)
        opacity = (1 - self.random.random((BATCH, 1, 2, TILES**2), np.float32) / (dusty + 1e-9)).clip(0)
        dust = (outwards > 0) - outwards * (self.between(0, 0.1) + self.between(0, 0.03, 3))[..., None]
        extremes += outwards * opacity * (outwards * (dust - extremes)).clip(0)
        return pairs, extremes.clip(0, 1)

    def examples(self, batches: int) -> list[Tensor]:
        """Kinds, features, the curves' ends, and some pixels as they were scanned and as they were taken."""
        made = []
        for index in range(batches):
            kind = KINDS[index % len(KINDS)]
            x, places = self.scenes(close=0.3 if kind == SOUND else 0)
            if kind == FADED:
                dense = self.some(0.22)
                x = self.exposed(x, dense)
                y = self.scanned(self.faded(x), dense)
            elif kind == MONOCHROME:
                y = self.scanned(self.toned(x, places).clip(0, 0.99), self.some(0.1))
            else:
                y = self.relit(x, places)
            scored = (each[..., :SCORED].astype(np.float32) for each in (y, x))
            features, ends, _ = describe(*self.finished(y))
            made.append((np.full(BATCH, kind), features, ends, *scored))
        return [torch.from_numpy(np.concatenate(each)) for each in zip(*made, strict=True)]

    def slides(self, batches: int) -> list[Tensor]:
        """As `examples`: dense or strongly cast slides, many of whose blacks the scanner has already set."""
        made = []
        for _ in range(batches):
            dense, green = self.some(0.5), self.some(0.2)
            x = self.exposed(self.scenes(close=0)[0], dense + green > 0)
            # Red casts are left out: once their blacks are set, they cannot be told from a sunset.
            cast = self.between(0, 1) * (self.between(0, 0.35) * BLUE + self.between(-0.2, 0.1) * (BLUE == 0))
            cast += green * (self.between(0.05, 0.25) * (BLUE == 0) - cast)
            y = self.scanned(self.faded(x), dense * (1 - green), adjusted=0.6 * (1 - green)) ** np.exp(-cast)
            y *= np.exp(-green * (self.between(0.15, 0.4) + self.between(0, 0.35) * (BLUE > 0)))
            shift, top = (y - x)[..., :NEIGHBOURS].mean(axis=2), y[..., :NEIGHBOURS].max(axis=(1, 2))
            plain = (shift[:, 2] - shift[:, :2].min(axis=1) > 0.12) | (top < 0.62)
            plain |= (shift[:, 1] - shift[:, ::2].mean(axis=1) > 0.04) & (top < 0.8)
            features, ends, _ = describe(*self.finished(y))
            batch = np.full(BATCH, FADED), features, ends, y[..., :SCORED], x[..., :SCORED]
            made.append([each[plain] for each in batch])
        return [torch.from_numpy(np.concatenate(each)) for each in zip(*made, strict=True)]


def colour_difference(estimate: Tensor, truth: Tensor) -> Tensor:
    """A quick stand-in for CIEDE2000: CIELAB linearised about mid-grey, with chroma counting less in vivid colours."""
    to_lab = torch.tensor([[21.0, 70, 8], [75, -115, 40], [28, 80, -108]])
    error, chroma = (to_lab @ (estimate - truth)).square(), (to_lab[1:] @ truth).square().sum(dim=1).sqrt()
    return (0.7 * error[:, 0] + error[:, 1:].sum(dim=1) / (1 + 0.025 * chroma) ** 2 + 0.01).sqrt().mean()


def descend(part: torch.nn.Module, loss: Callable[[Tensor], Tensor], rows: Tensor, steps: int) -> None:
    optimiser = torch.optim.AdamW(part.parameters(), weight_decay=0.4, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        optimiser.zero_grad()
        loss(rows[torch.randint(len(rows), (256,))]).backward()
        optimiser.step()
        schedule.step()


def train(examples: list[Tensor], steps: int) -> FadingNetwork:
    """Weight decay and jittered features keep the network from learning so few photographs by heart."""
    kinds, features, ends, scanned, taken = examples
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    network = FadingNetwork()
    network.mean, network.std = features.mean(dim=0), features.std(dim=0)
    noise = network.std * torch.randn(8192, features.shape[1])

    def jittered(rows: Tensor, amount: float) -> Tensor:
        return features[rows] + amount * noise.narrow(0, int(torch.randint(len(noise) - len(rows), ())), len(rows))

    def misjudged(rows: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(network.opinions(jittered(rows, 0.1)), kinds[rows, None].expand(-1, 2))

    def miscoloured(rows: Tensor) -> Tensor:
        return colour_difference(network.restore(jittered(rows, 0.07), ends[rows], scanned[rows]), taken[rows])

    descend(network.judges, misjudged, torch.arange(len(kinds)), steps * 3 // 5)
    descend(network.regressor, miscoloured, (kinds == FADED).nonzero()[:, 0], steps)
    return network


def read(path: Path) -> Thumbnail:
    with Image.open(path) as image:
        return thumbnail(torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("weights", type=Path)
    parser.add_argument("--batches", type=int, default=1800)
    parser.add_argument("--steps", type=int, default=5000)
    arguments = parser.parse_args()
    photos = [read(path) for path in sorted(arguments.photos.rglob("*.*"))]
    parts = Simulation(photos).examples(arguments.batches), Simulation(photos, 1).slides(arguments.batches // 3)
    network = train([torch.cat(each) for each in zip(*parts, strict=True)], arguments.steps)
    save_file(network.half().state_dict(), arguments.weights)


if __name__ == "__main__":
    main()
