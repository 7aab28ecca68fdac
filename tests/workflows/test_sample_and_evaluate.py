import json

import numpy as np
import pytest

import pipeline
from pipeline.diffusion.sde import EDM
from pipeline.networks.architectures.presets import PRESETS
from pipeline.networks.prior import Prior, PriorConfig
from tests.plugins.bright import Bright
from tests.support import crop, png, results, write_rows

pytestmark = pytest.mark.usefixtures("inline")


@pytest.fixture(scope="module")
def gaussian(tmp_path_factory):
    """A new network outputs 0, which makes it the exact denoiser of N(0.5, 0.25²) in each value."""
    folder = tmp_path_factory.mktemp("gaussian")
    card = PriorConfig(network=PRESETS["tiny"], sde=EDM(), prediction="edm", channels=1, size=(8, 8))
    Prior(card, card.build()).save(folder)
    return folder


def test_samples_follow_the_prior_and_a_plugins_likelihood_moves_them(gaussian, tmp_path):
    common = {
        "model": gaussian,
        "count": 32,
        "format": "tensor",
        "clip": False,
        "sampler": {"kind": "heun", "steps": 30},
    }
    pipeline.sample(pipeline.SampleConfig(output=tmp_path / "plain", **common))
    guided = {"plugins": ["tests.plugins.bright"], "likelihood": Bright()}
    pipeline.sample(pipeline.SampleConfig(output=tmp_path / "bright", **common, **guided))
    plain, bright = (np.array([row["x"] for row in results(tmp_path / name).values()]) for name in ("plain", "bright"))
    assert plain.shape == (32, 64)
    assert (plain.mean(), plain.std()) == pytest.approx((0.5, 0.25), abs=0.02)
    assert plain.max() > 1
    assert bright.mean() > 0.75


def test_evaluate_gives_the_closed_forms_of_a_gaussian_prior(gaussian, tmp_path):
    images = np.random.default_rng(0).integers(64, 192, (24, 1, 8, 8))
    for index, image in enumerate(images):
        (tmp_path / f"{index}.png").write_bytes(png(image / 255))
    metrics = ["denoising_error", "bits_per_dimension"]
    summary = pipeline.evaluate(
        pipeline.EvaluateConfig(model=gaussian, input=tmp_path, output=tmp_path / "out", metrics=metrics)
    )

    sigma, variance = np.array([0.02, 0.05, 0.1, 0.2, 0.5, 1]), np.mean((images / 255 - 0.5) ** 2)
    kept = 0.25**2 / (0.25**2 + sigma**2)
    error = np.exp(np.log((1 - kept) ** 2 * variance + kept**2 * sigma**2).mean())
    nats = np.mean(((images + 0.5) / 256 - 0.5) ** 2) / (2 * 0.25**2) + np.log(0.25 * np.sqrt(2 * np.pi))
    assert summary.metrics["denoising_error"] == pytest.approx(error, rel=0.05)
    assert summary.metrics["bits_per_dimension"] == pytest.approx(nats / np.log(2) + 8, abs=0.01)
    low, high = json.loads((tmp_path / "out" / "summary.json").read_text())["intervals"]["denoising_error"]
    assert low < summary.metrics["denoising_error"] < high


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_every_metric_has_an_interval_and_a_floor_and_workers_change_nothing(gaussian, dinov2, tmp_path):
    held_out = write_rows(tmp_path / "a.parquet", [{"image": png(crop(index, 8, 8, 1))} for index in range(9)])
    sampler = {"kind": "heun", "steps": 4}
    pipeline.sample(
        pipeline.SampleConfig(model=gaussian, output=tmp_path / "drawn", count=2, sampler=sampler, workers=1)
    )
    training = [{"id": f"photo {index}", "image": png(crop(index, 8, 8, 1))} for index in range(20, 30)]
    training.append({"id": "memorised", "image": results(tmp_path / "drawn")[1]["image"]["bytes"]})
    common = {
        "model": gaussian,
        "input": held_out,
        "metrics": ["psnr", "ssim", "frechet_distance", "kernel_distance"],
        "training": write_rows(tmp_path / "b.parquet", training),
        "sampler": sampler,
    }
    one, two = (
        pipeline.evaluate(
            pipeline.EvaluateConfig(output=tmp_path / str(workers), workers=workers, engine=engine, **common)
        )
        for workers, engine in ((1, "inline"), (2, "ray"))
    )
    assert one.metrics == pytest.approx(two.metrics, rel=1e-4)
    assert (one.ok, one.metrics["sample_count"], one.metrics["floor_count"]) == (9, 4, 4)
    assert one.metrics["frechet_distance"] > one.metrics["frechet_distance_floor"] > 0
    summary = json.loads((tmp_path / "1" / "summary.json").read_text())
    assert summary["intervals"].keys() == one.metrics.keys() - {"sample_count", "floor_count"}
    assert one.metrics["psnr"] == pytest.approx(np.mean([group["values"]["psnr"] for group in summary["groups"]]))
    assert summary["nearest"][1] == {"sample": 1, "training": "memorised", "distance": 0}
    assert summary["nearest"][0]["distance"] > 0.1
    assert "memorised" in (tmp_path / "1" / "report.html").read_text()
