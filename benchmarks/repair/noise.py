"""Real camera noise, and JPEG's blocks."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.repair.common import Row, psnr, read, restored

REAL = (("camera noise, PolyU's test pairs", "polyu/test", 38.7), ("strong, coarse noise, Nam's pairs", "cc", 37.5))
QUALITY, JPEGS = 30, 4


def mean_psnr(pictures, truths):
    """Pictures and truths are paired by the order of their names."""
    return np.mean(
        [psnr(pictures[one], truths[other]) for one, other in zip(sorted(pictures), sorted(truths), strict=True)]
    )


def score(data: Path) -> list[Row]:
    rows = []
    for subject, folder, target in REAL:
        noisy, clean = data / "real" / folder / "noisy", read(data / "real" / folder / "clean")
        before, after = mean_psnr(read(noisy), clean), mean_psnr(restored(noisy, "format=png").pictures, clean)
        rows.append(Row(subject, f"{after:.2f} dB, from {before:.2f}", f"{target}", bool(after >= target)))
    clean = dict(list(read(data / "kodak12").items())[:JPEGS])
    with tempfile.TemporaryDirectory() as scratch:
        for name, picture in clean.items():
            Image.fromarray(picture).save(Path(scratch, name).with_suffix(".jpg"), quality=QUALITY)
        before, after = (
            mean_psnr(read(scratch), clean),
            mean_psnr(restored(Path(scratch), "format=png").pictures, clean),
        )
    subject = f"JPEG at quality {QUALITY}, {JPEGS} Kodak photographs"
    return [*rows, Row(subject, f"{after:.2f} dB, from {before:.2f}", "a gain", bool(after > before))]
