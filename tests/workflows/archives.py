"""A small archive, and the commands that a person runs on it."""

import csv
import json

import numpy as np
from PIL import Image

import pipeline
from tests.support import photograph, results, with_noise

CLEAN = photograph(48, 56)


def scan(file, seed=0, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(with_noise(CLEAN, 15, seed)).save(file, **options)
    return file


def archive(folder, *names):
    for seed, name in enumerate(names):
        scan(folder / name, seed)
    return folder


def restore(source, output, **settings):
    return pipeline.restore(pipeline.RestoreConfig(input=source, output=output, **settings))


def levels(file):
    return np.asarray(Image.open(file))


def details(output):
    return {name: json.loads(row["details"]) for name, row in results(output).items()}


def listed(file):
    with open(file, encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def written(output):
    """When each copy was last written."""
    images = output / "images"
    return {str(file.relative_to(images)): file.stat().st_mtime_ns for file in images.rglob("*") if file.is_file()}


def redone(output, before):
    return {name for name, time in written(output).items() if before.get(name) != time}
