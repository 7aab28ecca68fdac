"""Simulated scans: a piece of a clean photograph, toned, damaged, grainy, and perhaps saved as JPEG."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
from PIL import Image, ImageFilter
from scipy.ndimage import gaussian_filter

from scripts.dust import sheets
from scripts.dust.sheets import log_uniform

_FAINTEST = 0.025
"""A pixel counts as damaged if it has changed by this much, and by more than the grain."""


class Place(NamedTuple):
    photo: int
    centre: np.ndarray
    """Across and down, on [0, 1]."""
    zoom: float
    negative: bool
    """A negative's twigs and shadows are light, so they look like scratches and dust."""


class Scans:
    """The sheets are drawn once, so that a scan costs a few array operations. Images are (3, side, side)."""

    def __init__(self, photos: list[Path], artefacts: Path, fonts: Path, side: int, seed: int, variety: int) -> None:
        self.random = random = np.random.default_rng(seed)
        self.side, self.photos = side, [Image.open(path).convert("RGB") for path in photos]
        sides = np.sqrt([photo.width * photo.height for photo in self.photos])
        self.chances = sides / sides.sum()
        outlines: list[list[np.ndarray]] = [[], []]
        for row in pq.read_table(artefacts).to_pylist():
            if len(outline := np.array(row["outline"], float)) > 2:
                outlines[row["kind"] not in ("dust", "dirt")].append(outline - outline.mean(axis=0))
        kinds: dict[str, tuple[Callable[..., np.ndarray], int]] = {
            "specks": (partial(sheets.specks, outlines=outlines), 8),
            "scratches": (sheets.scratches, 5),
            "cracks": (sheets.cracks, 4),
            "stars": (sheets.stars, 2),
            "lettering": (partial(sheets.lettering, fonts=sorted(fonts.rglob("*.ttf"))), 2),
            "handwriting": (sheets.handwriting, 1),
            "wires": (sheets.wires, 2),
            "poles": (sheets.poles, 2),
            "beads": (sheets.beads, 1),
            "eyes": (sheets.eyes, 1),
            "grain": (_grain, 2),
            "patches": (lambda random: (0.5 + 6 * sheets.field(random, 70)).clip(0, 1), 1),
        }
        self.sheets = {name: [draw(random) for _ in range(share * variety)] for name, (draw, share) in kinds.items()}

    def place(self) -> Place:
        random = self.random
        zoom = 1 if random.random() < 0.5 else log_uniform(random, 0.6, 3.5)
        return Place(random.choice(len(self.photos), p=self.chances), random.random(2), zoom, random.random() < 0.08)

    def scan(self, place: Place, damaged: bool) -> tuple[np.ndarray, np.ndarray]:
        """The scan, and how much the damage changed each pixel, in units of the least change that counts."""
        random = self.random
        clean = self._with_decoys(self._piece(place))
        if random.random() < 0.25:
            clean = _blurred(clean, random.uniform(0.4, 1.2))
        clean = self._toned(clean)
        x = self._damaged(clean) if damaged else clean
        # The scanner's own lens softens the damage too.
        if random.random() < 0.15:
            x, clean = _blurred(np.stack([x, clean]), random.uniform(0.5, 1.5))
        change = np.abs(x - clean).mean(axis=0)
        if random.random() < 0.15:
            x, change = self._toned(x, monochrome=True), change * 0.8
        sigma = log_uniform(random, 0.003, 0.06) * (random.random() < (0.85 if damaged else 0.6))
        grain, tone = self._cut("grain"), clean.mean(axis=0).clip(0, 1)
        colour = random.uniform(0, 1) * (np.abs(x[0] - x[2]).std() > 0.02)
        strength = sigma * (1 if random.random() < 0.4 else 0.3 + 1.6 * np.sqrt(tone * (1 - tone) ** 2))
        x = x + strength * (grain[:1] + np.float32(colour) * grain[1:])
        turns = random.integers(4) * (random.random() < 0.5)
        pair = self._saved(x), change / np.maximum(_FAINTEST, 1.2 * strength)
        return np.rot90(pair[0], turns, (1, 2)), np.rot90(pair[1], turns)

    def _cut(self, kind: str, turned: bool = True) -> np.ndarray:
        random, own = self.random, self.sheets[kind]
        top, left = random.integers(0, sheets.SIDE - self.side + 1, 2)
        piece = own[random.integers(len(own))][..., top : top + self.side, left : left + self.side]
        if turned:
            piece = piece[..., :: 1 if random.random() < 0.5 else -1, :: 1 if random.random() < 0.5 else -1]
        return piece.swapaxes(-1, -2) if random.random() < (0.5 if turned else 0.15) else piece

    def _piece(self, place: Place) -> np.ndarray:
        """The photographs are crisper than scans, so many are enlarged, or partly out of focus."""
        random, image = self.random, self.photos[place.photo]
        span, size = min(round(self.side / place.zoom), *image.size), np.array(image.size)
        left, top = (place.centre * size + span * random.uniform(-0.7, -0.3, 2)).clip(0, size - span).astype(int)
        piece = image.resize((self.side,) * 2, Image.Resampling.BICUBIC, (left, top, left + span, top + span))
        x = _floats(piece)
        if random.random() < 0.15:
            x += self._cut("patches") * (_floats(piece.filter(ImageFilter.GaussianBlur(random.uniform(1, 6)))) - x)
        x = 1 - x if place.negative else x
        return x[:, :, ::-1] if random.random() < 0.5 else x

    def _colour(self, low: float, high: float, tint: float) -> np.ndarray:
        colour = self.random.uniform(low, high) + self.random.normal(0, tint, (3, 1, 1))
        return colour.clip(0, 1).astype(np.float32)

    def _with_decoys(self, x: np.ndarray) -> np.ndarray:
        random = self.random
        if random.random() > 0.3:
            return x
        kinds = ["stars", "lettering", "handwriting", "wires", "poles", "beads", "eyes"]
        kind = kinds[random.choice(len(kinds), p=[0.13, 0.17, 0.09, 0.2, 0.18, 0.07, 0.16])]
        light, dark = self._colour(0.7, 1, 0.06), self._colour(0, 0.25, 0.03)
        if kind == "stars":
            sky = self._colour(0, 0.16, 0.025) + 0.06 * x
            sky += self._cut(kind) * (light + 0.08 * self._cut("grain")[1:] - sky)
            return sky if random.random() < 0.7 else sky + self._cut("patches") * (0.5 * x - sky)
        if kind == "eyes":
            x = random.uniform(0.1, 0.6) * (x - x.mean()) + self._colour(0.25, 0.75, 0.06)
            for opacity, colour in zip(self._cut(kind, turned=False), (light, dark / 2, light), strict=True):
                x = x + opacity * (colour - x)
            return x
        is_dark = random.random() < {"beads": 0.2, "lettering": 0.6}.get(kind, 0.55)
        if random.random() < 0.4:
            x = 0.2 * x + 0.8 * (self._colour(0.5, 1, 0.05) if is_dark else self._colour(0, 0.5, 0.08))
        opacity = self._cut(kind, turned=kind in ("wires", "beads")) * random.uniform(0.5, 1)
        return x + opacity * ((dark if is_dark else light) - x)

    def _toned(self, x: np.ndarray, monochrome: bool = False) -> np.ndarray:
        random = self.random
        if monochrome or random.random() < 0.25:
            x = x.mean(axis=0, keepdims=True).repeat(3, axis=0)
            sepia = log_uniform(random, 0.05, 0.9) * (random.random() < 0.5)
            return x * np.array([1, 1 - 0.4 * sepia, 1 - sepia], np.float32)[:, None, None]
        if random.random() < 0.5:
            black, white = self._colour(-0.05, 0.2, 0.03), self._colour(0.6, 1.1, 0.05)
            x = black + (white - black) * x.clip(1e-4, 1) ** log_uniform(random, 0.6, 1.7)
        return x

    def _damaged(self, x: np.ndarray) -> np.ndarray:
        """Dust is light on a negative and dark on a slide. Scratches are mostly light, and may have a dye's colour."""
        random = self.random
        is_light, chosen = random.random() < 0.72, random.random(4) < (0.85, 0.4, 0.5, 0.28)
        for kind in np.array(["specks", "specks", "scratches", "cracks"])[chosen] if chosen.any() else ["cracks"]:
            light = random.random() < (0.93 if is_light else {"specks": 0.1, "scratches": 0.4, "cracks": 0.7}[kind])
            opacity = (self._cut(kind) * log_uniform(random, 0.3 if kind == "cracks" else 0.45, 1.7)).clip(0, 1)
            colour = self._colour(0.8, 1.05, 0.1 if random.random() < 0.2 else 0.02)
            if kind == "cracks":
                colour = colour * np.array([1, 0.96, 0.88], np.float32)[:, None, None] ** random.uniform(0, 2.5)
                # The raised edge of a crack casts a shadow.
                if random.random() < 0.5:
                    x = x * (1 - random.uniform(0.1, 0.7) * np.roll(opacity, random.integers(-2, 3, 2), (0, 1)))
            x = x + opacity * ((colour if light else self._colour(0, 0.15, 0.02)) - x)
        return x

    def _saved(self, x: np.ndarray) -> np.ndarray:
        random = self.random
        image = Image.fromarray((x.clip(0, 1) * 255 + 0.5).astype(np.uint8).transpose(1, 2, 0))
        if random.random() < 0.2:
            image = image.filter(ImageFilter.UnsharpMask(random.uniform(0.6, 1.5), int(random.integers(30, 120)), 0))
        if random.random() < 0.5:
            quality, chroma = int(random.integers(60, 99)), int(random.choice([0, 2]))
            image.save(file := io.BytesIO(), "JPEG", quality=quality, subsampling=chroma)
            return _floats(Image.open(file))
        return _floats(image)


def _blurred(x: np.ndarray, sigma: float) -> np.ndarray:
    return gaussian_filter(x, sigma, truncate=3, axes=(-2, -1))


def _floats(image: Image.Image) -> np.ndarray:
    return np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C") / 255


def _grain(random: np.random.Generator) -> np.ndarray:
    """(4, SIDE, SIDE), of unit variance: one plane that all dyes share, and one for each."""
    size = log_uniform(random, 0.25, 1.8)
    grain = gaussian_filter(random.standard_normal((4, sheets.SIDE, sheets.SIDE), np.float32), (0, size, size))
    grain += random.uniform(-0.05, 0.08) * grain**2 / grain.std()
    return (grain - grain.mean()) / grain.std()
