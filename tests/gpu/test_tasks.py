"""What a worker does for each job gives the CPU's results on a GPU. These tests import Ray, but start none."""

import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from pipeline import load_prior
from pipeline.data.datasets.image_folder import ImageFile
from pipeline.data.datasets.measurements import find_measurements, read_measurements
from pipeline.data.storage.listing import list_input
from pipeline.data.storage.location import Location
from pipeline.diffusion.samplers import DDIM
from pipeline.evaluation.features import DINOV2, Features
from pipeline.inference.engine.batching import Draw, EncodedImage
from pipeline.inference.engine.memory_budget import MemoryBudget
from pipeline.inference.engine.worker import WorkerContext
from pipeline.inference.tasks.copy_writer import CopyWriter
from pipeline.inference.tasks.folder_reader import FolderReader, ScanRow
from pipeline.inference.tasks.records import ResultRows
from pipeline.inference.tasks.restore_files import RestoreFilesTask
from pipeline.inference.tasks.restore_image import ImageRestorer
from pipeline.inference.tasks.restore_rows import RestoreRowsTask
from pipeline.inference.tasks.sample import SampleTask
from pipeline.inference.tasks.score import ScoreTask
from pipeline.inverse.operators import Blur
from pipeline.inverse.solvers import Auto
from pipeline.networks.acceleration.optimise import optimise_for_inference
from pipeline.training.previews import preview
from pipeline.training.validation import Validation
from tests.support import crop, noisy_row, photograph, pixels, png, small_prior, with_noise, write_rows

CPU = torch.device("cpu")
ROWS = ResultRows("a model", "png")
PICTURES = [EncodedImage(str(index), png(crop(index)), f"digest {index}") for index in range(2)]


def on_both(cuda, task, rows, make_prior=small_prior):
    """Each row's result on the GPU, paired with that on the CPU."""
    benches = [
        WorkerContext(optimise_for_inference(make_prior(), device, torch.float32), device, lambda fraction: None)
        for device in (cuda, CPU)
    ]
    pairs = list(zip(*(task(rows, context) for context in benches), strict=True))
    assert len(pairs) == len(rows)
    return pairs


def assert_same_images(pairs):
    for on_gpu, on_cpu in pairs:
        assert (on_gpu["status"], on_cpu["status"]) == ("ok", "ok"), on_gpu
        assert np.abs(pixels(on_gpu) - pixels(on_cpu)).max() <= 1


@pytest.mark.parametrize("samples", [1, 2])
def test_restoring_measurements(cuda, tmp_path, samples):
    file = write_rows(tmp_path / "a.parquet", [noisy_row(index, index) for index in range(2)])
    found = find_measurements(list_input(Location.parse(str(file), "input")), [], None)
    rows = list(read_measurements(found.layout, found.shards[0][0]))
    assert_same_images(on_both(cuda, RestoreRowsTask(Auto(steps=1), Blur(sigma=0.5), None, 0, ROWS, samples), rows))


@pytest.mark.parametrize("damage", ["noise", "scratch", "blur", "draws"])
def test_restoring_files(cuda, tmp_path, damage):
    Image.fromarray(with_noise(photograph(64, 72), 20)).save(tmp_path / "a.png")
    Image.fromarray(255 * np.eye(64, 72, dtype=np.uint8)).save(tmp_path / "mask.png")
    folder, scan = (
        Location.parse(str(tmp_path), "input"),
        ImageFile("a.png", "mask.png" if damage == "scratch" else None),
    )
    restorer = ImageRestorer(Auto(steps=1), Blur(sigma=1) if damage == "blur" else None, None, {}, 1, 1, None, 0)
    restorer = replace(restorer, samples=2) if damage == "draws" else restorer
    task = RestoreFilesTask(FolderReader(folder, folder), {"": restorer}, CopyWriter(folder / "out"), ROWS)
    assert_same_images(on_both(cuda, task, [ScanRow(scan, "", 1)], lambda: load_prior("builtin:photo")))


def test_sampling(cuda):
    task = SampleTask(DDIM(steps=2), (8, 8), "b", 1, 2.0, None, True, 0, ROWS)
    assert_same_images(on_both(cuda, task, [Draw(0, 64), Draw(1, 64)], lambda: small_prior(classes=("a", "b"))))


def test_scoring(cuda, monkeypatch):
    monkeypatch.setattr("pipeline.inference.tasks.score.Auto", lambda **options: Auto(steps=1, **options))
    metrics = ("denoising_error", "psnr", "ssim")
    for on_gpu, on_cpu in on_both(cuda, ScoreTask(metrics, 0, thumbnails=True), PICTURES):
        for name in metrics:
            np.testing.assert_allclose(on_gpu[name], on_cpu[name], rtol=2e-3)


def test_the_features_of_the_distances(dinov2, cuda):
    features, images = Features(DINOV2), crop(0)[None]
    on_gpu = features(images, cuda).cpu()
    torch.testing.assert_close(on_gpu, features(images, CPU), rtol=0, atol=0.01)


def test_validation_and_previews_during_training(cuda, monkeypatch):
    monkeypatch.setattr("pipeline.training.previews.STEPS", 2)
    validation, found = Validation(np.stack([crop(0), crop(1)]), ["a", "b"], 0), []
    for device in (cuda, CPU):
        prior = small_prior(classes=("a", "b")).place(device)
        found.append((validation.error(prior, device), np.asarray(Image.open(io.BytesIO(preview(prior))), int)))
    assert found[0][0] == pytest.approx(found[1][0], rel=1e-3)
    assert np.abs(found[0][1] - found[1][1]).max() <= 1


def test_a_worker_takes_as_many_rows_as_the_gpus_memory_holds(cuda):
    prior, rows = optimise_for_inference(small_prior(), cuda), [Draw(each, 64**2) for each in range(10_000)]
    few, many = (MemoryBudget(prior, cuda, free).rows(rows) for free in (10**9, 4 * 10**9))
    assert 1 < few < many <= 4 * few + 4
