"""CIFAR-10 in memory, our training job, and what MLflow recorded of it."""

import hashlib
from functools import cache

import numpy as np
import pyarrow.parquet as pq

import pipeline
from pipeline.data.images.codec import decode
from pipeline.data.images.transforms import to_bytes
from pipeline.runtime.tracking.runs import Tracking
from pipeline.training.validation import Validation


def encoded(data, split):
    return [
        cell["bytes"]
        for file in sorted(data.glob(f"cifar10/{split}-*"))
        for cell in pq.read_table(file)["image"].to_pylist()
    ]


@cache
def training_images(data):
    return np.stack([to_bytes(decode(each)) for each in encoded(data, "train")])


def held_out(data, split, part):
    """`evaluate`'s denoising error, on these images."""
    files = encoded(data, split)[part]
    return Validation(np.stack(list(map(decode, files))), [hashlib.sha256(each).hexdigest() for each in files], 0)


def train(data, **settings):
    """With `tiny`, and all else as it comes."""
    source = {"input": data / "cifar10" / "train-*", "name": "benchmark", "network": {"preset": "tiny"}}
    return pipeline.train(pipeline.TrainConfig(**source | settings))


def history(summary, metric):
    """Steps, seconds and values."""
    points = sorted(Tracking().client.get_metric_history(summary.run_id, metric), key=lambda point: point.step)
    return np.array([(point.step, point.timestamp / 1000, point.value) for point in points]).T
