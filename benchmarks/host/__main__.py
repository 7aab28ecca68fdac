"""What a GPU would wait for, measured without one: python -m benchmarks.host DATA RELEASED

DATA holds kodak12/. RELEASED is a folder with the commit of format 1. The exit code is 1 if a target is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import ray
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

import pipeline
from benchmarks.archive.large import mosaic
from pipeline.inverse.noise import Gaussian
from pipeline.inverse.operators import Blur
from pipeline.inverse.problem import Problem
from pipeline.inverse.solve import solve
from pipeline.inverse.solvers import Auto
from tests.simulated_cuda import simulated_cuda
from tests.support import NOISE, small_prior, write_rows

FILES, ROWS, ROW_SIDE, ROUNDS = 40, 400, 256, 5
STAND_IN = "benchmarks.host.stand_in"
RELEASED_HOST_WORK = """
import hashlib, sys, time, torch
from pipeline.data.encoding import Signed, encode_pages
from pipeline.data.images import decode_pages
from pipeline.diffusion.randomness import RowNoise
from pipeline.inverse.estimation import estimate_noise
torch.set_num_threads(1)
for _ in range(int(sys.argv[2])):
    began, content = time.process_time(), open(sys.argv[1], "rb").read()
    (page,) = decode_pages(content)
    estimate_noise(y := torch.from_numpy(page.pixels))
    RowNoise(0, ["a"], "restore")(y[None])
    file = encode_pages(iter([Signed(page, "")]), "png")[1]
    hashlib.sha256(content), hashlib.sha256(file)
    print(time.process_time() - began, len(file))
"""


def restore(source, output, sleep, **keys):
    folder = Path(os.environ["STAND_IN_FOLDER"])
    (folder / "seconds").write_text(str(sleep))
    (folder / "intervals").write_text("")
    pipeline.restore(pipeline.RestoreConfig(input=source, output=output, workers=1, **keys))
    return np.array([json.loads(line) for line in (folder / "intervals").read_text().splitlines()])


def host_seconds(folder, released):
    """The CPU time that one 6-megapixel PNG takes on the host, and its copy's size, over the released commit's."""
    from pipeline.inference.tasks.restore_files import RestoreFilesTask

    command = [sys.executable, "-c", RELEASED_HOST_WORK, folder / "scans" / "0.png", str(ROUNDS)]
    lines = subprocess.run(command, cwd=released, check=True, capture_output=True, text=True).stdout.splitlines()
    (theirs, size), ours, task = min(tuple(map(float, line.split())) for line in lines), [], RestoreFilesTask.__call__

    def timed(*arguments):
        began, records = time.process_time(), task(*arguments)
        ours.append(time.process_time() - began)
        return records

    with patch.object(RestoreFilesTask, "__call__", timed):
        restore(folder / "scans", folder / "host", 0, limit=ROUNDS, batch_size=1, engine="inline", plugins=[STAND_IN])
    larger = (folder / "host" / "images" / "0.png.png").stat().st_size / size
    print(f"A 6-megapixel PNG takes {min(ours):.2f} CPU-seconds on the host, against {theirs:.2f}.")
    return [("host time", min(ours) / theirs, 0.2), ("file size", larger, 1.15)]


def idle_share(source, output):
    """The stand-in sleeps for as long as loading and storing take together, when they take turns with it."""
    trial = output / "trial"
    restore(source, trial, 0, engine="inline", limit=FILES // 8 if source.is_dir() else ROWS // 4, plugins=[STAND_IN])
    summary = json.loads((trial / "summary.json").read_text())
    sleep = summary["solve_seconds"] / sum(summary["rows_by_worker"])
    plugins = ["tests.plugins.logical_gpus", STAND_IN]
    intervals = restore(source, output / "all", sleep, engine="ray", device="cuda", plugins=plugins)
    return 1 - np.diff(intervals).sum() / np.ptp(intervals)


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += not operation.is_view
        return operation(*args, **kwargs or {})


def launch_ratio(photograph):
    """Operations in one deblurring by conjugate gradients: on the simulated GPU, over those on the CPU."""
    x, kernel = torch.tensor(photograph[:32, :32]).permute(2, 0, 1)[None] / 255, torch.eye(11)[None] / 11
    y = Gaussian(sigma=0.01).corrupt(Blur()(x, {"kernel": kernel}), np.random.default_rng(0))

    def count(device):
        problem = Problem(y.to(device), Blur(), Gaussian(sigma=0.01), {"kernel": kernel.to(device)}, (3, 32, 32))
        prior = small_prior().place(device)
        with Launches() as launches:
            solve(prior, problem, Auto(), seed=0, ids="a")
        return launches.count

    needed = count(torch.device("cpu"))
    with simulated_cuda() as device:
        return count(device) / needed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("released", type=Path)
    options = parser.parse_args()
    picture = mosaic([np.asarray(Image.open(path)) for path in sorted(options.data.glob("kodak12/*.png"))], 2000, 3000)
    figures = [("launches", launch_ratio(picture), 1.5)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ |= {"SCOREPIPE_HOME": str(folder / "home"), "STAND_IN_FOLDER": scratch}
        (folder / "scans").mkdir()
        Image.fromarray(picture).save(folder / "scans" / "0.png")
        for index in range(1, FILES):
            (folder / "scans" / f"{index}.png").hardlink_to(folder / "scans" / "0.png")
        y = picture[:ROW_SIDE, :ROW_SIDE].transpose(2, 0, 1) / np.float32(255)
        rows = [{"id": str(index), "y": y.ravel(), "y_shape": y.shape, "noise": NOISE} for index in range(ROWS)]
        write_rows(folder / "rows.parquet", rows, row_group_size=16)
        figures += host_seconds(folder, options.released)
        ray.init(address="local", num_gpus=1, include_dashboard=False, log_to_driver=False)
        for name, source in (("a folder", "scans"), ("Parquet", "rows.parquet")):
            figures.append((f"idle on {name}", idle_share(folder / source, folder / f"{source}.out"), 0.15))
    for name, value, most in figures:
        print(f"{name}: {value:.3f} (target: at most {most})")
    sys.exit(0 if all(value <= most for _, value, most in figures) else "A target is missed.")


if __name__ == "__main__":
    main()
