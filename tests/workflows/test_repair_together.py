"""Several kinds of damage in one photograph, found by the shipped estimators: from a file, a row and an array."""

import json
from dataclasses import replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from scipy import ndimage
from skimage import data

import pipeline
from pipeline.inverse.estimators import Estimate, Estimator
from tests.support import psnr, results, with_noise
from tests.workflows.archives import details, levels, restore

pytestmark = pytest.mark.usefixtures("inline")

SHARP = data.camera()[60:220, 170:330]
SOFT = with_noise(ndimage.gaussian_filter(SHARP.astype(float), 1.2), 3)


def table(file, y, **columns):
    cells = {"id": "a", "y": np.float32(y).ravel(), "y_shape": list(y.shape), **columns}
    pq.write_table(pa.table({name: [cell] for name, cell in cells.items()}), file)
    return file


@pytest.fixture
def scan(tmp_path):
    Image.fromarray(SOFT).save(tmp_path / "a.png")
    return tmp_path / "a.png"


def test_a_file_a_row_and_an_array_get_the_same_repair(scan, tmp_path):
    restore(scan, tmp_path / "file", repair="all", keep_grain=0.3)
    rows = table(tmp_path / "rows.parquet", SOFT[None] / 255)
    summary = restore(rows, tmp_path / "row", repair="all", keep_grain=0.3, format="tensor")
    array = pipeline.reconstruct(SOFT / 255, repair="all", keep_grain=0.3, ids=["a"])
    row, copy = results(tmp_path / "row")["a"], levels(tmp_path / "file/images/a.png.png")
    assert "Sharpened the image." in str(summary)
    assert json.loads(row["details"])["found"] == details(tmp_path / "file")["a.png"]["found"] == array.details["found"]
    assert array.details["found"]["blur"]["sigma"] == pytest.approx(1.2, abs=0.2)
    np.testing.assert_allclose(np.reshape(row["x"], SOFT.shape), array.x, atol=2e-3)
    assert psnr(copy, 255 * array.x.clip(0, 1)) > 42
    assert psnr(copy, SHARP) > psnr(SOFT, SHARP) + 2


def test_a_picture_that_is_enlarged_is_sharpened_too(scan, tmp_path):
    restore(scan, tmp_path / "out", repair=["noise", "blur"], enlarge=2)
    copy = Image.open(tmp_path / "out/images/a.png.png")
    assert copy.size == (320, 320)
    assert psnr(np.asarray(copy.resize((160, 160), Image.Resampling.BICUBIC)), SHARP) > psnr(SOFT, SHARP) + 2


def test_a_stated_blur_that_does_not_fit_is_flagged_with_the_one_that_would(scan, tmp_path):
    summary = restore(scan, tmp_path / "out", operator={"kind": "blur", "sigma": 4})
    suggested = details(tmp_path / "out")["a.png"]["suggested_sigma"]
    assert (summary.flagged, suggested) == (1, pytest.approx(1.2, abs=0.2))
    assert f"The stated blur does not fit a.png: try operator.sigma={suggested}." in str(summary)


@pytest.mark.parametrize(
    ("y", "arguments", "message"),
    [
        (np.zeros((5, 16, 16)), {}, "need a grey or RGB picture"),
        (SOFT.astype(float), {}, r"needs a picture on \[0, 1\]"),
        (SOFT / 255, {"samples": 2, "keep_draws": True}, "State the damage instead"),
        (SOFT / 255, {"repair": "mould"}, "not a kind of damage here"),
    ],
)
def test_what_cannot_be_repaired_gets_a_sentence(y, arguments, message):
    with pytest.raises((pipeline.Refused, pipeline.BadRow), match=message):
        pipeline.reconstruct(y, **{"repair": "all"} | arguments)


def test_a_plugins_estimator_looks_at_measurements_too(tmp_path):
    class DeadColumn(Estimator):
        kind: Literal["dead_column"] = "dead_column"

        def __call__(self, y, damage):
            alive = y[0].any(dim=0).expand(y.shape[1:])
            return Estimate(replace(damage, tensors={"mask": alive}), 1.0)

    y = np.full((1, 24, 24), 0.5)
    y[..., 7] = 0
    settings = {"estimators": ["dead_column"], "noise": {"sigma": 0}, "format": "tensor"}
    try:
        restore(table(tmp_path / "rows.parquet", y), tmp_path / "out", **settings)
    finally:
        del Estimator.kinds["dead_column"]
    np.testing.assert_allclose(results(tmp_path / "out")["a"]["x"], 0.5, atol=0.03)


@pytest.mark.parametrize("grain", [3, 14])
def test_fading_is_undone_together_with_grain_whether_that_is_light_or_heavy(grain):
    truth = data.astronaut()[::2, ::2]
    faded = 255 * (0.08 + 0.9 * (truth / 255) ** np.array([0.45, 0.85, 0.9]))
    result = pipeline.reconstruct(with_noise(faded, grain).transpose(2, 0, 1) / 255, repair=["noise", "fading"])
    assert psnr(255 * result.x.transpose(1, 2, 0), truth) > psnr(faded, truth) + 4
