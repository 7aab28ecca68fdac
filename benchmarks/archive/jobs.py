"""`restore` as a job on damaged files. This uses only what format 1 offered, so that it runs in that commit too."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import ray
from PIL import Image

import pipeline
from benchmarks.archive.tasks import BLUR_SIGMA, damage

OPERATORS = {"upscale": "downsample", "blur": {"kind": "blur", "sigma": BLUR_SIGMA}}


def start_ray():
    ray.init(address="local", num_cpus=len(os.sched_getaffinity(0)), include_dashboard=False, log_to_driver=False)


def restored(task, photographs, kernels, folder, **settings):
    """The results, and the core-seconds that an image took, reading and writing included."""
    jobs, seconds, results = {}, 0, {}
    for index, (name, clean) in enumerate(photographs.items()):
        damaged = damage(task, clean, index, kernels)
        job = folder / ("all" if damaged.kernel is None else str(index % 8))
        (job / "scans").mkdir(parents=True, exist_ok=True)
        (job / "scans" / name).write_bytes(damaged.content)
        jobs[job] = {"operator": OPERATORS[task]} if task in OPERATORS else {}
        if damaged.kernel is not None:
            np.save(job / "kernel.npy", damaged.kernel)
            jobs[job] = {"kernel": job / "kernel.npy"}
        if damaged.missing is not None:
            (job / "masks").mkdir(exist_ok=True)
            Image.fromarray(damaged.missing).save(job / "masks" / name)
            jobs[job] = {"masks": job / "masks"}
    for job, own in jobs.items():
        pipeline.restore(pipeline.RestoreConfig(input=job / "scans", output=job / "out", **own, **settings))
        summary = json.loads((job / "out" / "summary.json").read_text())
        seconds += summary["solve_seconds"] * ray.cluster_resources()["CPU"] / len(summary["rows_by_worker"])
        results |= {file.stem: np.asarray(Image.open(file)) for file in (job / "out" / "images").iterdir()}
    return [results[name] for name in photographs], seconds / len(photographs)


def restored_by(checkout, task, photographs, kernels, folder):
    """The same, by the package in another checkout. Our own benchmarks go with it."""
    folder.mkdir(parents=True)
    for name, place in (("pipeline", checkout / "pipeline"), ("benchmarks", Path(__file__).parents[1])):
        (folder / name).symlink_to(place.resolve())
    (folder / "call").write_bytes(pickle.dumps((task, photographs, dict(kernels), folder / "jobs")))
    command = [sys.executable, "-m", "benchmarks.archive.jobs"]
    subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(folder)}, check=True)
    return pickle.loads((folder / "answer").read_bytes())


if __name__ == "__main__":
    start_ray()
    Path("answer").write_bytes(pickle.dumps(restored(*pickle.loads(Path("call").read_bytes()))))
