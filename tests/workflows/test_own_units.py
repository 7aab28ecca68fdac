import json

import imagecodecs
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import pipeline
from pipeline.errors import Refused
from pipeline.networks.architectures.presets import PRESETS
from pipeline.networks.prior import Prior
from pipeline.runtime.pyfunc import _load_pyfunc
from tests.data.dicom_files import dicom
from tests.support import crop, pixels, png, results, small_prior

pytestmark = pytest.mark.usefixtures("inline")

SLICES = [np.rint(3000 * crop(index, 16, 24, 1) - 1000).astype(np.int16) for index in range(3)]
AUTO, DDIM = {"kind": "auto", "steps": 2}, {"kind": "ddim", "steps": 2}


def saved(folder, **card):
    card = small_prior().card.model_copy(update={"channels": 1, "size": (16, 24), "network": PRESETS["tiny"], **card})
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        Prior(card, card.build()).save(folder)
    return str(folder)


def tensor(row, name):
    return np.reshape(row[name], row[f"{name}_shape"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("ct"), range=(-1000.0, 2000.0))


@pytest.fixture(scope="module")
def slices(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slices")
    for index, each in enumerate(SLICES):
        (folder / f"IM{index}").write_bytes(dicom((each[0] + 1024).astype(np.uint16), RescaleIntercept=-1024))
    return folder


@pytest.fixture(scope="module")
def measured(inline, slices, tmp_path_factory):
    output = tmp_path_factory.mktemp("measured")
    pipeline.degrade(pipeline.DegradeConfig(input=slices, output=output, noise={"sigma": 600}))
    return output


def test_dicom_is_degraded_and_restored_in_hounsfield_units(measured, model, tmp_path):
    rows = {row["id"]: row for row in pq.read_table(list(measured.glob("*.parquet"))).to_pylist()}
    pipeline.restore(pipeline.RestoreConfig(input=measured, output=tmp_path, model=model, solver=AUTO, samples=2))
    for index, truth in enumerate(SLICES):
        row, result = rows[f"IM{index}"], results(tmp_path)[f"IM{index}"]
        np.testing.assert_array_equal(tensor(row, "truth"), truth)
        assert np.std(tensor(row, "y") - truth) == pytest.approx(600, rel=0.15)
        details = json.loads(result["details"])
        for found, image in ((result["psnr"], tensor(result, "x")), (details["measurement_psnr"], tensor(row, "y"))):
            error = np.mean(np.square(image.clip(-1000, 2000) - truth))
            assert found == pytest.approx(10 * np.log10(3000**2 / error), abs=1e-3)
        same = pipeline.reconstruct(tensor(row, "y"), noise=600, prior=model, solver=AUTO, samples=2, ids=[row["id"]])
        np.testing.assert_allclose(tensor(result, "x"), same.x, atol=1)
        assert details["spread"]["max"] == pytest.approx(same.spread.max(), rel=1e-2)
        assert (details["noise"]["sigma"], details["range"]) == (600, [-1000, 2000])
    assert "-1000 to 2000" in (tmp_path / "report.html").read_text()


def test_samples_are_floats_in_the_priors_units_unless_a_png_is_asked_for(model, tmp_path):
    keys = {"model": model, "count": 1, "sampler": DDIM, "size": [8, 12]}
    pipeline.sample(pipeline.SampleConfig(output=tmp_path / "floats", **keys))
    pipeline.sample(pipeline.SampleConfig(output=tmp_path / "png", format="png", **keys))
    x = tensor(results(tmp_path / "floats")[0], "x")
    np.testing.assert_allclose(x, pipeline.load_prior(model).sample(size=(8, 12), sampler=DDIM)[0], atol=1)
    assert np.abs(pixels(results(tmp_path / "png")[0]) - 255 * (x.clip(-1000, 2000) + 1000) / 3000).max() < 0.51


def test_evaluate_and_the_pyfunc_agree_with_the_same_weights_on_the_unit_range(model, slices, tmp_path):
    plain, unit = saved(tmp_path / "plain"), (np.float32(SLICES) + 1000) / 3000
    np.save(tmp_path / "unit.npy", unit)
    scores = [
        pipeline.evaluate(
            pipeline.EvaluateConfig(model=own, input=place, output=tmp_path / name, training=place, sampler=DDIM)
        ).metrics
        for name, own, place in (("a", model, slices), ("b", plain, tmp_path / "unit.npy"))
    ]
    # The noise follows from each file's bytes, so the two errors are separate estimates.
    assert scores[0]["denoising_error"] == pytest.approx(scores[1]["denoising_error"], rel=0.15)
    assert scores[0]["nearest_distance"] == pytest.approx(scores[1]["nearest_distance"], rel=1e-3)
    denoised = _load_pyfunc(model).predict({"noisy": np.float32(SLICES), "sigma": 300})
    expected = _load_pyfunc(plain).predict({"noisy": unit, "sigma": 0.1})
    np.testing.assert_allclose(denoised, 3000 * expected - 1000, atol=0.1)


def test_evaluate_points_out_images_in_other_units_than_the_priors(model, tmp_path):
    np.save(tmp_path / "a.npy", crop(0, 16, 24, 1))
    summary = pipeline.evaluate(pipeline.EvaluateConfig(model=model, input=tmp_path / "a.npy", output=tmp_path / "o"))
    assert "Check their units" in str(summary)


def test_degrade_keeps_the_depth_of_a_png_and_with_a_range_its_numbers(tmp_path):
    counts = np.arange(32 * 48, dtype=np.uint16).reshape(32, 48)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(counts))

    def truth(name, **keys):
        output = tmp_path / name
        pipeline.degrade(pipeline.DegradeConfig(input=tmp_path / "a.png", output=output, size=[16, 24], **keys))
        return pq.read_table(list(output.glob("*.parquet"))).to_pylist()[0]

    expected = counts.reshape(16, 2, 24, 2).mean(axis=(1, 3))[2:-2, 2:-2]
    np.testing.assert_allclose(tensor(truth("own", range=[0, 4095]), "truth")[0, 2:-2, 2:-2], expected, atol=0.01)
    np.testing.assert_allclose(imagecodecs.png_decode(truth("png")["truth"]["bytes"])[2:-2, 2:-2], expected, atol=0.51)


def test_an_archive_of_pictures_is_refused_before_anything_is_written(model, tmp_path):
    (tmp_path / "a.png").write_bytes(png(crop(0)))
    with pytest.raises(Refused, match="archive of pictures"):
        pipeline.restore(pipeline.RestoreConfig(input=tmp_path / "a.png", output=tmp_path / "out", model=model))
    assert not (tmp_path / "out").exists()
