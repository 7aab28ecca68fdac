"""CT and MRI through `degrade`, Parquet and `reconstruct`, and what "PSNR before" compares."""

import json

import numpy as np
import pytest
import torch
from skimage.transform import iradon, radon

from pipeline import reconstruct
from pipeline.cli import main
from pipeline.inference.tasks.restore_rows import as_image
from pipeline.inverse.noise import Gaussian
from pipeline.inverse.operators import MulticoilMri, Operator
from pipeline.inverse.operators.function import Function
from pipeline.inverse.problem import Problem
from tests.support import crop, noisy_row, png, results, small_prior, write_rows

pytestmark = [pytest.mark.usefixtures("inline"), pytest.mark.filterwarnings("ignore:Radon transform")]
X = crop(0, 24, 24, channels=1)
QUICK = {"prior": "builtin:photo", "solver": {"steps": 2}, "precision": "fp32"}


def psnr(x, truth):
    return -10 * np.log10(np.mean((np.clip(x, 0, 1) - truth) ** 2))


def restored(folder, *settings):
    arguments = [f"input={folder}/in", f"output={folder}/out", "format=tensor", "solver.steps=2", *settings]
    assert main(["restore", *arguments]) == 0
    return results(folder / "out")


def test_sinograms_of_scikit_image_with_their_own_angles_beat_their_filtered_back_projections(tmp_path):
    rows, before = [], {}
    for first in (0, 11):
        angles = first + np.arange(8) * 22.5
        y = radon(X[0], angles, circle=False)
        before[first] = psnr(iradon(y, angles, circle=False), X)
        tensors = {"y": y.ravel(), "y_shape": y.shape, "angles": angles, "angles_shape": [8], "x": X.ravel()}
        rows.append({"id": first, **tensors})
    write_rows(tmp_path / "in" / "a.parquet", rows)
    for first, row in restored(tmp_path, "operator.kind=radon", "operator.circle=false", "noise.sigma=0.01").items():
        assert json.loads(row["details"])["measurement_psnr"] == pytest.approx(before[first], abs=0.2)
        assert row["psnr"] > before[first] + 3
    assert "Plain reconstruction" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.parametrize("keys", [("radon", "views=12"), ("multicoil_mri", "acceleration=3")], ids=lambda keys: keys[0])
def test_what_degrade_measures_is_restored(tmp_path, keys):
    (tmp_path / "a.png").write_bytes(png(X))
    settings = f"operator.kind={keys[0]}", f"operator.{keys[1]}", "noise.sigma=0.005"
    assert main(["degrade", f"input={tmp_path}", f"output={tmp_path}/in", *settings]) == 0
    (row,) = restored(tmp_path).values()
    assert row["psnr"] > json.loads(row["details"])["measurement_psnr"] + 1


def test_a_column_of_the_users_that_is_named_like_a_scanners_tensor_is_still_carried(tmp_path):
    write_rows(tmp_path / "in" / "a.parquet", [noisy_row("a", sampling="by lot", angles=[1, 2])])
    row = restored(tmp_path)["a"]
    assert (row["status"], row["sampling"], row["angles"]) == ("ok", "by lot", [1, 2])


@pytest.mark.parametrize("sort", [np.asarray, torch.tensor])
def test_complex_k_space_and_sensitivities_give_what_their_parts_give_alone_or_in_a_batch(sort):
    parts = MulticoilMri(coils=2, acceleration=2).draw(X.shape, {}, np.random.default_rng(0))
    y = MulticoilMri()(torch.tensor(X)[None], {name: each[None] for name, each in parts.items()})[0]
    k, maps = (torch.complex(*each).numpy() for each in (y, parts["sensitivities"]))
    expected = reconstruct(y, "multicoil_mri", 0.01, tensors=parts, **QUICK).x
    tensors = {"sensitivities": sort(maps), "sampling": parts["sampling"].numpy() > 0}
    alone = reconstruct(sort(k), "multicoil_mri", 0.01, tensors=tensors, **QUICK).x
    both = reconstruct(sort(np.stack([k, k / 2])), "multicoil_mri", 0.01, tensors=tensors, **QUICK).x
    assert (type(alone), alone.dtype, both.shape) == (type(sort(X)), sort(X).dtype, (2, *X.shape))
    for x in (alone, both[0]):
        np.testing.assert_allclose(x, expected, atol=1e-3)


def test_a_complex_image_is_found_with_a_prior_of_two_channels_in_its_own_units():
    card = small_prior().card.model_copy(update={"channels": 2})
    card = type(card)(**dict(card) | {"range": (-50, 50)})
    image = 50 * X[0] * np.exp(2j * np.linspace(-1, 1, 24))
    tensors = MulticoilMri(acceleration=1.5).draw(X.shape, {}, np.random.default_rng(0))
    coils = np.fft.ifftshift(torch.complex(*tensors["sensitivities"]).numpy() * image, axes=(1, 2))
    k = np.fft.fftshift(np.fft.fft2(coils, norm="ortho"), axes=(1, 2))
    operator, prior = {"kind": "multicoil_mri", "unknown": "complex"}, type(small_prior())(card, card.build())
    real, imaginary = reconstruct(k, operator, 0.05, prior, tensors=tensors, solver={"steps": 20}).x
    assert np.linalg.norm(real + 1j * imaginary - image) < 0.1 * np.linalg.norm(image)


def test_the_noise_of_a_sinogram_is_estimated_along_its_detectors():
    y = radon(np.outer(np.hanning(48), np.hanning(48)), np.arange(12) * 15.0)
    y = y + np.random.default_rng(0).normal(0, 0.2, y.shape)
    result = reconstruct(y, {"kind": "radon", "views": 12}, prior=small_prior(), solver={"steps": 1})
    assert (result.x.shape, result.details["noise"]["sigma"]) == ((48, 48), pytest.approx(0.2, rel=0.25))


def shown_before(operator):
    operator = Function(kind="function", function=operator) if callable(operator) else Operator.parse(operator)
    y = operator(torch.tensor(X)[None], {})
    return y[0].numpy(), as_image(Problem(y, operator, Gaussian(sigma=0), {}, X.shape))


@pytest.mark.parametrize(
    "operator",
    ["jpeg", {"kind": "blur", "sigma": 1, "boundary": "circular"}, torch.sqrt],
    ids=["jpeg", "blur", "function"],
)
def test_a_damaged_picture_is_scored_as_it_is(operator):
    np.testing.assert_array_equal(*shown_before(operator))


def test_a_plugins_measurement_in_the_shape_of_the_image_is_not_taken_for_one():
    np.testing.assert_allclose(shown_before(lambda x: 1e-4 * x.mT.flip(2))[1], X, atol=1e-4)
    assert shown_before({"kind": "fourier_magnitude", "oversampling": 1})[1] is None
