"""Blur that is found unaided: photographed camera shakes, and soft focus against being told it."""

import tempfile
from itertools import product
from pathlib import Path

import numpy as np
from scipy import ndimage

from benchmarks.repair.common import Row, psnr, read, restored

BORDER, MOST_SHIFT = 20, 8
SIZES = (0.7, 1.0, 1.3, 1.6, 2.0, 2.5)
"""A Gaussian's sigma, or a disc's radius. The 12 Kodak photographs get one blur each."""
CROP, NOISE = (320, 480), 0.01
REPAIR = "repair=[noise,blur]"


def aligned_psnr(picture, truth):
    """After the best shift in quarter pixels, less a border, as Levin et al. (2009) score."""
    inner = np.s_[BORDER:-BORDER, BORDER:-BORDER]

    def score(shift):
        return psnr(ndimage.shift(picture.astype(float), shift, order=1)[inner], truth[inner])

    whole = range(-MOST_SHIFT, MOST_SHIFT + 1)
    best = max(product(whole, whole), key=lambda shift: psnr(np.roll(picture, shift, (0, 1))[inner], truth[inner]))
    return max(map(score, product(*(each + np.arange(-3, 4) / 4 for each in best))))


def gaussian(sigma):
    return ndimage.gaussian_filter(np.pad([[1.0]], round(4 * sigma)), sigma, mode="constant")


def disc(radius):
    """Each pixel has the share of its area that the disc covers."""
    side, fine = 2 * int(radius + 0.5) + 1, 32
    places = (np.arange(side * fine) + 0.5) / fine - side / 2
    covered = (np.hypot(places[:, None], places) <= radius).reshape(side, fine, side, fine).sum(axis=(1, 3))
    return covered / covered.sum()


def shakes(data):
    shaken, sharp = (read(data / "real" / "levin" / each) for each in ("shaken", "sharp"))
    run = restored(data / "real" / "levin" / "shaken", REPAIR)
    before, after = (
        np.array([aligned_psnr(each[name], sharp[name]) for name in sharp]) for each in (shaken, run.pictures)
    )
    mean, gain, seconds = after.mean(), (after - before).min(), run.core_seconds
    return [
        Row("camera shake", f"{mean:.2f} dB, from {before.mean():.2f}", "32.2 dB", mean >= 32.2),
        Row("camera shake, the least gain", f"{gain:+.2f} dB", "0 dB", gain >= 0),
        Row("camera shake, core-seconds each", f"{seconds:.1f}", "10", seconds <= 10),
    ]


def soft_focus(data):
    random, truths, soft, kernels = np.random.default_rng(0), {}, {}, {}
    for (size, shape), picture in zip(product(SIZES, (gaussian, disc)), read(data / "kodak12").values(), strict=True):
        name, middle = f"{shape.__name__} {size}.png", np.array(picture.shape[:2]) // 2
        crop = tuple(slice(centre - side // 2, centre + side // 2) for centre, side in zip(middle, CROP, strict=True))
        kernels[name], truths[name] = shape(size), picture[crop]
        blurred = ndimage.convolve(picture.astype(float), kernels[name][..., None], mode="mirror")[crop]
        soft[name] = np.rint(blurred + 255 * NOISE * random.standard_normal(blurred.shape)).clip(0, 255).astype("u1")
    with tempfile.TemporaryDirectory() as scratch:
        for name, kernel in kernels.items():
            np.save(Path(scratch, f"{name}.npy"), kernel)
        sheet = Path(scratch, "kernels.csv")
        sheet.write_text("path,kernel\n" + "".join(f"{name},{scratch}/{name}.npy\n" for name in kernels))
        told = restored(soft, f"overrides={sheet}").pictures
    found = restored(soft, REPAIR).pictures
    scores = {name: [psnr(each[name], truths[name]) for each in (soft, found, told)] for name in soft}
    scores["the mean"] = np.mean(list(scores.values()), axis=0)
    return [
        Row(
            f"soft focus, {name.removesuffix('.png')}",
            f"{after:.2f} dB, from {before:.2f}",
            f"within 1 dB of {knowing:.2f}",
            after >= knowing - 1,
        )
        for name, (before, after, knowing) in scores.items()
    ]


def score(data):
    return shakes(data) + soft_focus(data)
