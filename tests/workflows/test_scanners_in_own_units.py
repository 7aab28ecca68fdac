"""Where ranges, scanners, estimated noise and bounds meet."""

import json

import numpy as np
import pytest
import torch
from skimage import data, transform

import pipeline
from pipeline import reconstruct
from pipeline.inference.tasks.restore_rows import as_image
from pipeline.inverse.assembly import checked_problem
from pipeline.inverse.noise import Poisson
from pipeline.inverse.operators import Blur, MulticoilMri
from pipeline.units import ValueRange
from tests.support import crop, results, write_rows

pytestmark = [pytest.mark.usefixtures("inline"), pytest.mark.filterwarnings("ignore:Radon transform")]
X, ANGLES = crop(0, 16, 16, 1), np.arange(6) * 30.0
INSIDE = np.hypot(*np.ogrid[-8:8, -8:8]) <= 8
SINOGRAM = transform.radon(X[0] * INSIDE, ANGLES) + np.random.default_rng(0).normal(0, 0.05, (16, 6))
QUICK = {"solver": {"steps": 1}, "precision": "fp32"}
RADON = {"tensors": {"angles": ANGLES}, **QUICK}


def chain(*operators):
    return {"kind": "chain", "operators": operators}


def rescale(slope=1, intercept=0):
    return {"kind": "rescale", "slope": slope, "intercept": intercept}


@pytest.fixture(scope="module")
def hounsfield():
    prior = pipeline.load_prior("builtin:photo")
    return type(prior)(prior.card.model_copy(update={"range": (-1000.0, 2000.0)}), prior.network)


@pytest.mark.parametrize("sigma", [0.05, None])
def test_a_closing_rescale_changes_neither_the_method_nor_the_picture(sigma, hounsfield):
    expected, factor = reconstruct(SINOGRAM, "radon", sigma, **RADON), 3000 * 1e-4
    operator = chain(rescale(intercept=1000), "radon", rescale(1e-4, 2))
    result = reconstruct(factor * SINOGRAM + 2, operator, sigma and factor * sigma, hounsfield, **RADON)
    np.testing.assert_allclose((result.x + 1000) / 3000, expected.x, atol=2e-3)
    assert result.details["noise"]["sigma"] == pytest.approx(factor * expected.details["noise"]["sigma"], rel=1e-3)


def test_k_space_may_be_complex_behind_a_rescale():
    parts = MulticoilMri(coils=2, acceleration=2).draw(X.shape, {}, np.random.default_rng(0))
    y = MulticoilMri()(torch.tensor(X)[None], {name: each[None] for name, each in parts.items()})[0]
    expected = reconstruct(y, "multicoil_mri", 0.01, tensors=parts, **QUICK).x
    tensors = parts | {"sensitivities": torch.complex(*parts["sensitivities"])}
    result = reconstruct(
        1e-5 * torch.complex(*y), chain(rescale(1e-5), "multicoil_mri"), 1e-7, tensors=tensors, **QUICK
    )
    torch.testing.assert_close(result.x, expected, rtol=0, atol=2e-3)


def test_a_measurement_far_below_the_priors_range_is_flagged(hounsfield):
    assert "too_faint_for_prior" in reconstruct(1e-5 * SINOGRAM, "radon", 5e-7, **RADON).details["flags"]
    assert "too_faint_for_prior" in reconstruct(SINOGRAM, "radon", 0.05, hounsfield, **RADON).details["flags"]


@pytest.mark.parametrize("sigma", [0, 1, 40])
def test_a_slice_of_air_is_not_flagged(sigma, hounsfield):
    y = transform.radon(np.full((16, 16), -990.0), ANGLES) + np.random.default_rng(0).normal(0, sigma, (16, 6))
    assert "too_faint_for_prior" not in reconstruct(y, "radon", sigma, hounsfield, **RADON).details["flags"]


def test_a_job_says_which_rows_seem_to_be_in_other_units(hounsfield, tmp_path):
    hounsfield.save(tmp_path / "prior")
    images = {"picture": X, "slice": 3000 * X - 1000}
    rows = [{"id": name, "y": y.ravel(), "y_shape": y.shape} for name, y in images.items()]
    write_rows(tmp_path / "in" / "a.parquet", rows)
    places = {"input": tmp_path / "in", "output": tmp_path / "out", "model": str(tmp_path / "prior")}
    summary = pipeline.restore(pipeline.RestoreConfig(**places, noise={"sigma": 0.01}))
    flags = {name: json.loads(row["details"])["flags"] for name, row in results(tmp_path / "out").items()}
    assert [name for name in flags if "too_faint_for_prior" in flags[name]] == ["picture"]
    assert "1 of them vary by less than a thousandth" in str(summary)


@pytest.mark.parametrize("sigma", [4, 40])
def test_the_noise_of_a_phantom_is_measured_and_not_set_to_what_suits_photographs(sigma, hounsfield):
    x = 2000 * transform.resize(data.shepp_logan_phantom(), (64, 64)) - 900
    result = reconstruct(x + np.random.default_rng(0).normal(0, sigma, x.shape), prior=hounsfield, **QUICK)
    assert 0.8 * sigma < result.details["noise"]["sigma"] < 1.6 * sigma


def test_psnr_before_takes_the_background_off_counts_whose_kernel_loses_light():
    units, kernel = ValueRange(1000, 4000), {"kernel": torch.tensor([[0.9]])}
    y = 0.9 * units.from_unit(torch.tensor(X))
    problem = checked_problem(y, Blur(), Poisson(peak=1), kernel, None, units=units)
    np.testing.assert_allclose(as_image(problem), X, atol=1e-4)
