"""What `repair=all` does to clean photographs, and to traps: pictures whose content looks like damage."""

from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from benchmarks.repair.common import Row, psnr, read, restored

WALLPAPERS, SKIMAGE = Path("/usr/share/backgrounds"), Path(str(files("skimage") / "data"))
"""The first is Debian's lomiri-wallpapers-16.04."""
SIDE = 640
TRAPS = {
    "stars": SKIMAGE / "hubble_deep_field.jpg",
    "highlights in eyes, and badges": SKIMAGE / "astronaut.png",
    "whiskers": SKIMAGE / "chelsea.png",
    "print": SKIMAGE / "page.png",
    "handwriting": SKIMAGE / "text.png",
    "glints on chrome": SKIMAGE / "motorcycle_left.png",
    "rigging at dusk": SKIMAGE / "rocket.jpg",
    "cables against the sky": WALLPAPERS / "Bridge_by_Sander_Klootwijk.jpg",
    "a background out of focus": WALLPAPERS / "Dragonfly_by_Bolly.jpg",
    "dandelions against the light": WALLPAPERS / "seeding_by_Clements_Engelhardt.jpg",
    "a sunset": WALLPAPERS / "sunset_by_Aitzol_Berasategi.jpg",
    "lamplight": WALLPAPERS / "Wine_by_Jakkub_Mede.jpg",
}


def traps(data):
    pictures = {name: Image.open(file) for name, file in TRAPS.items()}
    for picture in pictures.values():
        picture.thumbnail((SIDE, SIDE) if max(picture.size) > 2 * SIDE else picture.size, Image.Resampling.LANCZOS)
    grey = Image.open(SKIMAGE / "camera.png")
    pictures["sepia toning"] = ImageOps.colorize(grey, (38, 22, 12), (244, 232, 206), (150, 112, 76))
    pictures["a cyanotype"] = ImageOps.colorize(grey, (10, 34, 84), (232, 240, 244), (70, 124, 178))
    pictures["jewellery"] = Image.open(data / "cbsd68" / "157055.webp")
    pictures["shells sewn on clothes"] = Image.open(data / "cbsd68" / "229036.webp")
    return {f"{name}.png": np.asarray(picture) for name, picture in pictures.items()}


def _wrongly_repaired(details):
    """Real photographs have some noise, so removing that is no mistake."""
    steps = details["operator"].get("operators", [details["operator"]])
    found = {"fading"} & {kind for kind, each in details.get("found", {}).items() if "left" not in each}
    return sorted(found | {{"mask": "dust"}.get(each["kind"], each["kind"]) for each in steps} - {"identity"})


def score(data):
    clean = read(data / "kodak12")
    run = restored(data / "kodak12", "repair=all")
    scores = [psnr(run.pictures[name], picture) for name, picture in clean.items()]
    rows = [
        Row("clean Kodak photographs, the worst", f"{min(scores):.1f} dB", "40 dB", min(scores) >= 40),
        Row("clean Kodak photographs, the median", f"{np.median(scores):.1f} dB", "45 dB", np.median(scores) >= 45),
    ]
    run = restored(pictures := traps(data), "repair=all")
    for name, picture in pictures.items():
        wrong = _wrongly_repaired(run.details[name])
        found = f"{psnr(run.pictures[name], picture):.1f} dB" + (f", taken for {' and '.join(wrong)}" if wrong else "")
        rows.append(Row(f"trap: {name.removesuffix('.png')}", found, "no dust, blur or fading repaired", not wrong))
    return rows
