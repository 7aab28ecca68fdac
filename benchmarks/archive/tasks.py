"""The kinds of damage, done to arrays (H, W, 3) of bytes without the product."""

import io
import zlib
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

GRAIN_LEVELS, GRAIN_BLUR = 15, 0.7
BLUR_SIGMA = 1.6


class Damaged(NamedTuple):
    pixels: np.ndarray
    content: bytes
    kernel: np.ndarray | None = None
    missing: np.ndarray | None = None


def as_file(values, kind="PNG", **more):
    file, options = io.BytesIO(), {"quality": 75} if kind == "JPEG" else {"compress_level": 1}
    Image.fromarray(np.rint(values).clip(0, 255).astype(np.uint8)).save(file, kind, **options)
    return Damaged(np.asarray(Image.open(file)), file.getvalue(), **more)


def scratches(height, width, random):
    sheet = Image.new("1", (width, height))
    while np.mean(sheet) < 0.03:
        start, turns = (
            random.random(2) * (width, height),
            random.uniform(0, 2 * np.pi) + random.normal(0, 0.1, 8).cumsum(),
        )
        path = start + random.uniform(5, 30) * np.stack([np.cos(turns), np.sin(turns)], axis=1).cumsum(axis=0)
        ImageDraw.Draw(sheet).line([tuple(point) for point in path], 1, int(random.integers(1, 5)))
    return np.asarray(sheet)


def damage(task, clean, index, kernels):
    random, (height, width) = np.random.default_rng([zlib.crc32(task.encode()), index]), clean.shape[:2]
    noise = random.standard_normal(clean.shape)
    match task.split():
        case ["clean"]:
            return as_file(clean)
        case ["noise", levels]:
            return as_file(clean + int(levels) * noise)
        case ["grain"]:
            grain = ndimage.gaussian_filter(noise, GRAIN_BLUR, axes=(0, 1))
            return as_file(clean + GRAIN_LEVELS * grain / grain.std(), "JPEG")
        case ["shake"]:
            kernel = kernels[f"k{index % 8 + 1}"].astype(float)
            blurred = ndimage.convolve(clean.astype(float), kernel[..., None], mode="mirror")
            return as_file(blurred + 2.55 * noise, kernel=kernel)
        case ["blur"]:
            return as_file(
                ndimage.gaussian_filter(clean.astype(float), BLUR_SIGMA, mode="mirror", axes=(0, 1)) + 2.55 * noise
            )
        case ["noise", levels, "and", "scratches"]:
            missing = scratches(height, width, random)
            return as_file(np.where(missing[..., None], 255, clean + int(levels) * noise), missing=missing)
        case ["upscale"]:
            return as_file(
                np.asarray(Image.fromarray(clean).resize((width // 2, height // 2), Image.Resampling.BICUBIC))
            )
        case ["missing"] | ["scratches"]:
            missing = random.random((height, width)) < 0.7 if task == "missing" else scratches(height, width, random)
            return as_file(np.where(missing[..., None], 255, clean), missing=missing)


def psnr(result, truth):
    return float(
        10 * np.log10(255**2 / max(np.square(np.rint(result).clip(0, 255) - truth.astype(float)).mean(), 1e-10))
    )
