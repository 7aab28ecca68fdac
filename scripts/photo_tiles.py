"""Make the training images of builtin:photo: python scripts/photo_tiles.py PHOTOS OUTPUT

PHOTOS holds the clean photographs that pipeline/networks/photo/credits.csv lists. Training draws every file equally
often, so all are cut into tiles of about one size. Twenty more photographs come from Debian's lomiri-wallpapers-16.04,
scikit-image and scikit-learn. Most of those are large, so each of their tiles is cut at another scale and angle.
"""

import argparse
import math
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image

SIDE, CUT_TILES = 300, 200
LEAST_GRADIENT = 1.0
"""A tile whose neighbouring pixels differ by fewer levels than this is blank, and teaches next to nothing."""
WALLPAPERS, SKIMAGE = Path("/usr/share/backgrounds"), Path(str(files("skimage") / "data"))
SKLEARN = Path(str(files("sklearn") / "datasets" / "images"))

# Each photograph's share of the tiles, and its largest scale. Shrinking removes a camera's noise and JPEG's blocks.
PHOTOGRAPHS = {
    WALLPAPERS / "aitzgorri_by_Aitzol_Berasategi.jpg": (5, 0.45),
    WALLPAPERS / "friends_by_Aitzol_Berasategi.jpg": (12, 0.4),
    WALLPAPERS / "life_by_Aitzol_Berasategi.jpg": (9, 0.45),
    WALLPAPERS / "picosdeeuropa_by_Aitzol_Berasategi.jpg": (8, 0.45),
    WALLPAPERS / "Picture_0B_by_freespace.jpg": (5, 0.5),
    WALLPAPERS / "Picture_1A_by_freespace.jpg": (6, 0.7),
    WALLPAPERS / "seeding_by_Clements_Engelhardt.jpg": (3, 0.25),
    WALLPAPERS / "sunset_by_Aitzol_Berasategi.jpg": (3, 0.3),
    WALLPAPERS / "Wine_by_Jakkub_Mede.jpg": (12, 0.35),
    SKIMAGE / "astronaut.png": (8, 1.0),
    SKIMAGE / "brick.png": (2, 1.0),
    SKIMAGE / "camera.png": (4, 1.0),
    SKIMAGE / "chelsea.png": (3, 1.0),
    SKIMAGE / "coffee.png": (5, 1.0),
    SKIMAGE / "grass.png": (1, 1.0),
    SKIMAGE / "gravel.png": (1, 1.0),
    SKIMAGE / "rocket.jpg": (3, 0.8),
    SKIMAGE / "text.png": (1, 1.0),
    SKLEARN / "china.jpg": (7, 0.8),
    SKLEARN / "flower.jpg": (2, 0.8),
}


def cut(photo: Image.Image, largest: float, random: np.random.Generator) -> Image.Image:
    smallest = min(largest, max(largest / 4, SIDE / min(photo.size)))
    scale = largest if random.random() < 0.25 else math.exp(random.uniform(math.log(smallest), math.log(largest)))
    side = min(round(SIDE / scale), *photo.size)
    # Turning blurs, unless shrinking follows.
    angle = random.choice([random.normal(0, 5), random.uniform(-45, 45)]) if scale < 0.7 else 0
    outer = math.ceil(side * (abs(math.sin(math.radians(angle))) + math.cos(math.radians(angle)))) + 4
    if outer > min(photo.size) or not angle or random.random() < 0.3:
        angle, outer = 0, side
    left, top = (random.integers(each - outer + 1) for each in photo.size)
    part = photo.crop((left, top, left + outer, top + outer))
    if (shrink := side // (2 * SIDE)) > 1:
        part, outer, side = part.reduce(shrink), outer // shrink, side // shrink
    part, margin = part.rotate(angle, Image.Resampling.BICUBIC), (outer - side) // 2
    sharp = scale < 0.5 and random.random() < 0.4
    method = Image.Resampling.BOX if sharp else Image.Resampling.LANCZOS
    return part.resize((min(SIDE, side),) * 2, method, (margin, margin, margin + side, margin + side))


def tiles(folder: Path) -> Iterator[tuple[str, np.ndarray]]:
    for path in sorted(folder.rglob("*.webp")):
        pixels = np.asarray(Image.open(path).convert("RGB"))
        down, across = (max(1, round(side / SIDE)) for side in pixels.shape[:2])
        parts = (part for band in np.array_split(pixels, down) for part in np.array_split(band, across, axis=1))
        yield from ((f"{path.parent.name}-{path.stem}-{number}", part) for number, part in enumerate(parts))
    random, total = np.random.default_rng(0), sum(share for share, _ in PHOTOGRAPHS.values())
    for path, (share, largest) in PHOTOGRAPHS.items():
        photo = Image.open(path).convert("RGB")
        if (shrink := int(0.5 / largest + 0.6)) > 1:
            photo, largest = photo.reduce(shrink), largest * shrink
        for number in range(CUT_TILES * share // total):
            yield f"{path.stem}-{number}", np.asarray(cut(photo, largest, random))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    for name, pixels in tiles(arguments.photos):
        if np.abs(np.diff(pixels.astype(np.int16), axis=1)).mean() >= LEAST_GRADIENT:
            Image.fromarray(pixels).save(arguments.output / f"{name}.png", compress_level=1)


if __name__ == "__main__":
    main()
