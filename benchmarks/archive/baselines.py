"""The classic methods. Each is tuned on other photographs, and is told the true noise level."""

import json
import time
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage
from skimage import restoration

from benchmarks.archive.tasks import BLUR_SIGMA, GRAIN_BLUR, GRAIN_LEVELS, damage, psnr

RECORD = Path(__file__).with_name("baselines.json")
TUNING_IMAGES, TUNING_SIDE = 4, 160


def cbm3d(levels, damaged):
    import bm3d

    return 255 * bm3d.bm3d_rgb(damaged.pixels / 255, levels / 255)


def cbm3d_with_spectrum(levels, damaged):
    import bm3d

    np.trapz = np.trapezoid  # bm4d 4 calls it by the name that NumPy has dropped.
    point = np.zeros(damaged.pixels.shape[:2])
    point[0, 0] = 1
    power = np.abs(np.fft.fft2(ndimage.gaussian_filter(point, GRAIN_BLUR, mode="wrap"))) ** 2
    return 255 * bm3d.bm3d_rgb(damaged.pixels / 255, power / power.mean() * (levels / 255) ** 2 * power.size)


def deconvolved(method, setting, damaged):
    """Mirrored, and faded to the mean, so that no edge rings."""
    kernel = damaged.kernel
    if kernel is None:
        kernel = ndimage.gaussian_filter(np.pad([[1.0]], 6), BLUR_SIGMA, mode="constant")
    margin, planes = 2 * len(kernel), []
    for plane in damaged.pixels.transpose(2, 0, 1) / 255:
        padded = np.pad(np.pad(plane, margin, "reflect"), margin, "linear_ramp", end_values=plane.mean())
        planes.append(method(padded, kernel, setting)[2 * margin : -2 * margin, 2 * margin : -2 * margin])
    return 255 * np.dstack(planes)


def lanczos(damaged):
    height, width = damaged.pixels.shape[:2]
    return np.asarray(Image.fromarray(damaged.pixels).resize((2 * width, 2 * height), Image.Resampling.LANCZOS))


def biharmonic(damaged):
    return 255 * restoration.inpaint_biharmonic(damaged.pixels, damaged.missing.astype("u1") > 0, channel_axis=2)


def candidates(task):
    match task.split():
        case ["noise", levels]:
            return {f"CBM3D at {factor} σ": partial(cbm3d, factor * int(levels)) for factor in (0.85, 0.93, 1.0, 1.08)}
        case ["grain"]:
            plain = {f"CBM3D at {factor} σ": partial(cbm3d, factor * GRAIN_LEVELS) for factor in (1.3, 1.6, 1.9, 2.2)}
            return plain | {
                f"CBM3D with the grain's spectrum, at {factor} σ": partial(cbm3d_with_spectrum, factor * GRAIN_LEVELS)
                for factor in (0.7, 0.85, 1.0, 1.15)
            }
        case ["shake"] | ["blur"]:
            balances, iterations = (0.001, 0.002, 0.004, 0.008, 0.016), (10, 20, 40, 80)
            return {f"Wiener, {each}": partial(deconvolved, restoration.wiener, each) for each in balances} | {
                f"Richardson–Lucy, {each} steps": partial(deconvolved, restoration.richardson_lucy, each)
                for each in iterations
            }
        case ["upscale"]:
            return {"Lanczos": lanczos}
        case ["missing"] | ["scratches"]:
            return {"biharmonic": biharmonic}
    return {}


def scored(task, photographs, data, kernels):
    """The best method's name, and its PSNR on each photograph. They take long, so they are recorded as they come."""
    record, methods = json.loads(RECORD.read_text()) if RECORD.exists() else {}, candidates(task)
    if task not in record:
        paths = sorted(data.glob("bsds200/*.jpg"))[:TUNING_IMAGES]
        crops = [np.asarray(Image.open(path))[80:, 80:][:TUNING_SIDE, :TUNING_SIDE] for path in paths]
        pairs = [(damage(task, crop, index, kernels), crop) for index, crop in enumerate(crops)]
        best = max(methods, key=lambda name: sum(psnr(methods[name](damaged), crop) for damaged, crop in pairs))
        record[task] = {"method": best, "psnr": {}}
    own = record[task]
    for index, (name, clean) in enumerate(photographs.items()):
        if name not in own["psnr"]:
            own["psnr"][name] = round(psnr(methods[own["method"]](damage(task, clean, index, kernels)), clean), 3)
            RECORD.write_text(json.dumps(record, indent=1, ensure_ascii=False) + "\n")
    return own["method"], [own["psnr"][name] for name in photographs]


def cbm3d_seconds(clean):
    """Of all its threads together."""
    damaged, began = damage("noise 25", clean, 0, None), time.process_time()
    cbm3d(25, damaged)
    return time.process_time() - began
