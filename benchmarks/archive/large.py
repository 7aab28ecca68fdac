"""Time and memory for large scans, grainy and of 16 bits."""

import json
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
import tifffile
from PIL import Image
from scipy import ndimage

from benchmarks.archive.tasks import scratches

SIZES = {6: (2000, 3000), 24: (4000, 6000), 100: (8200, 12200)}
DAMAGE = {"noise": [], "noise and scratches": ["masks=masks"], "blur": ["operator.kind=blur", "operator.sigma=1.5"]}


def mosaic(photographs, height, width):
    row = np.concatenate([each for each in photographs if each.shape[:2] == (512, 768)], axis=1)
    return np.tile(row, (height // 512 + 1, width // row.shape[1] + 1, 1))[:height, :width]


def write_scan(photographs, folder, height, width):
    random, scan = np.random.default_rng(0), mosaic(photographs, height, width).astype(np.uint16)
    for strip in np.array_split(scan, height // 500):
        grain = ndimage.gaussian_filter(random.standard_normal(strip.shape, np.float32), 0.7, axes=(0, 1))
        strip[:] = 257 * (strip + grain * (10 / grain.std())).clip(0, 255)
    for name in ("scans", "masks"):
        (folder / name).mkdir(parents=True)
    tifffile.imwrite(folder / "scans" / "scan.tif", scan, rowsperstrip=64)
    mask = np.tile(scratches(512, 768, random), (height // 512 + 1, width // 768 + 1))[:height, :width]
    Image.fromarray(mask).save(folder / "masks" / "scan.png")


def workers_peak_bytes(command, **options):
    """The most memory that a Ray worker of this command ever had resident, by the kernel's own count."""
    process, peak = subprocess.Popen(command, **options), 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError, StopIteration):
            for each in psutil.Process(process.pid).children(recursive=True):
                if each.name().startswith("ray::"):
                    with open(f"/proc/{each.pid}/status") as status:
                        peak = max(peak, 1024 * int(next(line for line in status if "VmHWM" in line).split()[1]))
        time.sleep(0.25)
    if process.returncode:
        raise SystemExit(f"{command} ended with {process.returncode}")
    return peak


def measure(photographs, folder, megapixels, keys=()):
    for size in megapixels:
        write_scan(photographs, own := folder / f"large-{size}", *SIZES[size])
        for name, damage in DAMAGE.items():
            command = [sys.executable, "-c", "from pipeline.cli import main; raise SystemExit(main())", "restore"]
            command += ["input=scans", f"output={name}", "engine=ray", *damage, *keys]
            peak = workers_peak_bytes(command, stdout=subprocess.DEVNULL, cwd=own)
            seconds = json.loads((own / name / "summary.json").read_text())["solve_seconds"]
            print(
                f"{size} megapixels, {name}: {seconds / size:.1f} s each, {peak / 1e9:.2f} GB in the worker", flush=True
            )
