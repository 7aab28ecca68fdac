"""Finding soft focus and camera shake in photographs that the network was not trained on."""

import json

import numpy as np
import pytest
import torch
from scipy import ndimage, signal
from skimage import data

from pipeline import reconstruct
from pipeline.inverse.estimators import Damage
from pipeline.inverse.estimators.blur import find_blur, finding, suggested_sigma, with_faint_noise
from pipeline.inverse.estimators.blur.kernels import soft_focus_of
from pipeline.inverse.noise import Gaussian, Grain
from pipeline.inverse.operators import Blur, Chain, Downsample, Mask
from pipeline.inverse.problem import Problem
from pipeline.inverse.solve import solve
from pipeline.inverse.solvers import Auto
from pipeline.networks.loading import load_prior
from tests.support import psnr, with_noise

SHARP = data.camera()[60:260, 150:350].astype(float)
NOISE = Gaussian(sigma=1.5 / 255)
HOOK = np.zeros((11, 11))
HOOK[range(1, 9), range(1, 9)], HOOK[8, 3:8] = 1, 2
HOOK /= HOOK.sum()
SHAKEN, SOFT = ndimage.convolve(SHARP, HOOK), ndimage.gaussian_filter(SHARP, 1.5)


def scanned(levels):
    return torch.from_numpy(with_noise(levels, 1.5))[None]


def found(levels, **known):
    estimate = find_blur(scanned(levels), Damage(**{"operator": None, "tensors": {}, "noise": NOISE} | known))
    return estimate and estimate.damage


def likeness(kernel, truth):
    """At the best shift, in quarter pixels."""
    kernel, truth = (ndimage.gaussian_filter(np.kron(np.pad(each, 2), np.ones((4, 4))), 2) for each in (kernel, truth))
    return signal.correlate(kernel, truth).max() / np.linalg.norm(kernel) / np.linalg.norm(truth)


@pytest.mark.parametrize("sigma", [0.9, 1.5, 2.5])
def test_soft_focus_is_measured_to_an_eighth(sigma):
    damage = found(ndimage.gaussian_filter(SHARP, sigma))
    assert damage.operator == Blur(open_edges=True)
    assert damage.findings["blur"].measures["sigma"] == pytest.approx(sigma, rel=0.125)
    assert float(damage.tensors["kernel"].sum()) == pytest.approx(1)


def test_a_disc_is_told_from_a_gaussian_of_its_width():
    disc = (np.hypot(*np.ogrid[-3:4, -3:4]) <= 2.5) / 21
    kernel = found(ndimage.convolve(SHARP, disc)).tensors["kernel"].numpy()
    middle = len(kernel) // 2
    assert kernel[middle, middle + 1] > 0.9 * kernel[middle, middle]


@pytest.mark.parametrize("factor", [0.9, 1.15])
def test_a_discs_zeros_correct_a_misread_width(factor, monkeypatch):
    kernel = soft_focus_of(1.8, 1)
    misread(monkeypatch, width=1.8 * factor, disc=0.7)
    assert found(ndimage.convolve(SHARP, kernel)).findings["blur"].measures["sigma"] == pytest.approx(1.8, rel=0.025)


def test_a_clean_picture_whose_blur_is_taken_for_a_disc_does_not_ring(monkeypatch):
    misread(monkeypatch, sharp=0, soft=1, shaken=0, width=1.9, disc=0.9)
    sharp = ndimage.gaussian_filter(SHARP, 0.8) / 3
    y = ndimage.gaussian_filter(SHARP / 3, (1.2, 2)).round()
    assert psnr(255 * reconstruct(y[None] / 255, repair=["noise", "blur"]).x[0], sharp) > psnr(y, sharp)


@pytest.mark.parametrize("stated", [False, True])
def test_faint_noise_that_denoising_leaves_counts_in_full_under_a_blur(stated):
    y = torch.from_numpy(with_noise(SHAKEN, 1.2))[None]
    known = Damage(Blur() if stated else None, {"kernel": torch.tensor(HOOK)} if stated else {}, Gaussian(sigma=0))
    noise = with_faint_noise(y, known).noise if stated else find_blur(y, known).damage.noise
    finest = noise.sigma * (1 if stated else noise.spectrum[0][-1] ** 0.5)
    assert 255 * finest == pytest.approx(1.25, rel=0.15)


def test_a_slight_stated_blur_does_not_make_texture_count_as_noise():
    known = Damage(Blur(sigma=0.4), {}, Gaussian(sigma=0))
    assert with_faint_noise(scanned(data.gravel()), known) is known


def test_a_shake_is_traced_centred_and_recorded():
    damage = found(SHAKEN)
    kernel, noted = damage.tensors["kernel"].numpy(), damage.findings["blur"]
    assert likeness(kernel, HOOK) > 0.95 > likeness(kernel, HOOK[::-1, ::-1])
    np.testing.assert_allclose(ndimage.center_of_mass(kernel), len(kernel) // 2, atol=0.05)
    np.testing.assert_allclose(json.loads(json.dumps(noted.measures))["kernel"], kernel, atol=1e-5)
    assert noted.words.startswith("camera shake over about 1")
    assert damage.noise.sigma > NOISE.sigma


@pytest.mark.parametrize("background", [SHARP, SOFT, SHAKEN], ids=["sharp", "soft", "shaken"])
def test_a_picture_with_a_sharp_part_has_no_blur_and_costs_no_search(background, monkeypatch):
    monkeypatch.delattr(finding, "detailed_windows")
    picture = background.copy()
    picture[70:140, 80:150] = SHARP[70:140, 80:150]
    assert found(picture) is None


@pytest.mark.parametrize("picture", [np.full((90, 90), 128), np.zeros((90, 90)), SOFT[:20], SOFT[:1, :1]])
def test_a_blank_or_tiny_picture_is_not_deblurred(picture):
    for y in (scanned(picture), torch.from_numpy(picture.astype("u1"))[None]):
        estimate = find_blur(y, Damage(None, {}, NOISE))
        assert estimate is None or estimate.damage.operator is None


@pytest.mark.parametrize("operator", [Blur(sigma=1), Downsample()])
def test_what_the_user_states_wins(operator):
    assert found(SOFT, operator=operator) is None


def misread(monkeypatch, **wrong):
    read = finding.read
    monkeypatch.setattr(finding, "read", lambda survey: read(survey)._replace(**wrong))


def test_a_blur_that_is_read_too_wide_backs_off_until_it_fits(monkeypatch):
    misread(monkeypatch, width=2.6)
    assert found(SOFT).findings["blur"].measures["sigma"] == pytest.approx(1.6, abs=0.25)


@pytest.mark.parametrize("wrong", [{"sharp": 0, "soft": 1, "width": 1.5}, {"sharp": 0.3, "soft": 0.7, "width": 1.5}])
def test_a_blur_that_does_not_fit_or_is_unsure_is_left_and_reported(wrong, monkeypatch):
    misread(monkeypatch, **wrong)
    damage = found(SHARP)
    assert (damage.operator, damage.tensors, damage.noise) == (None, {}, NOISE)
    assert damage.findings["blur"].left


@pytest.mark.parametrize(("picture", "fits"), [(SOFT, True), (SHARP, False)])
def test_an_unsure_blur_is_repaired_on_request_only_if_it_fits(picture, fits, monkeypatch):
    misread(monkeypatch, sharp=0.3, soft=0.7, shaken=0, width=1.5)
    damage = found(picture, repairs_unsure=True)
    blur = damage.findings["blur"]
    assert ("kernel" in damage.tensors, bool(blur.risk), not blur.left) == (fits, fits, fits)


def test_sharp_dust_that_is_masked_does_not_hide_the_blur():
    observed = np.random.default_rng(0).random(SOFT.shape) > 0.01
    observed[:, 90] = False
    damage = found(np.where(observed, SOFT, 255), tensors={"mask": torch.from_numpy(observed)})
    assert damage.findings["blur"].measures["sigma"] == pytest.approx(1.5, rel=0.125)
    assert damage.tensors.keys() == {"mask", "kernel"}


def test_the_wide_blur_of_a_large_deep_scan_is_measured_on_a_smaller_copy():
    large = ndimage.gaussian_filter(np.kron(data.camera()[:400, 50:450], np.ones((3, 3))), 8)
    y = torch.from_numpy(with_noise(large, 1.5).astype("u2") * 16).expand(3, -1, -1)
    measures = find_blur(y, Damage(None, {}, NOISE, white=4095)).damage.findings["blur"].measures
    assert measures["sigma"] == pytest.approx(8, rel=0.15)
    assert measures["kernel_reduced_by"] > 1


def test_grain_keeps_its_spectrum_beside_the_kernels_error(monkeypatch):
    grain = Grain(sigma=0.008, spectrum=[[3, 2, 1, 1, 1, 0.8, 0.5, 0.5]])
    with_error = found(SOFT, noise=grain).noise
    monkeypatch.setattr(finding, "_FOCUS_ERROR", 0)
    noise = found(SOFT, noise=grain).noise
    assert noise.sigma**2 * noise.spectrum[0][0] == pytest.approx(3 * 0.008**2, rel=0.05)
    assert with_error.sigma**2 * with_error.spectrum[0][0] > 1.05 * 3 * 0.008**2


def test_slight_softness_under_heavy_grain_is_not_repaired():
    slight, grain = ndimage.gaussian_filter(SHARP, 0.8), Grain(sigma=0.04, spectrum=[[4, 3, 2, 1, 1, 0.5, 0.2, 0.1]])
    assert found(slight).operator == Blur(open_edges=True)
    assert found(slight, noise=grain) is None


def test_a_jpegs_quantisation_counts_as_noise():
    noise = found(SOFT, jpeg_steps=torch.full((2, 8, 8), 12)).noise
    finest = noise.sigma * noise.spectrum[0][-1] ** 0.5
    assert finest == pytest.approx(np.hypot(NOISE.sigma, 12 / 255 / 12**0.5), rel=0.01)


def test_the_suggested_sigma_is_the_pictures_own_whatever_is_stated():
    stated = Damage(Blur(sigma=3), {}, NOISE)
    suggested = [suggested_sigma(scanned(each), stated) for each in (SOFT, SHARP, SHAKEN)]
    assert suggested == [pytest.approx(1.5, abs=0.2), 0, None]


def test_blur_is_found_where_torchs_default_type_is_double():
    torch.set_default_dtype(torch.float64)
    try:
        kernels = [found(each[30:170, 30:170]).tensors["kernel"] for each in (SOFT, SHAKEN)]
    finally:
        torch.set_default_dtype(torch.float32)
    assert {each.dtype for each in kernels} == {torch.float32}


def test_a_scratch_costs_a_deconvolution_little():
    part, observed = np.s_[50:146, 50:146], np.abs(np.subtract(*np.indices((96, 96)))) >= 2
    y, kernel = scanned(SHAKEN[part])[None] / 255, {"kernel": torch.tensor(HOOK).float()[None]}
    mask = torch.from_numpy(observed)[None].float()
    whole, scratched = (
        solve(load_prior("builtin:photo"), problem, Auto(), seed=0, ids="a")
        for problem in (
            Problem(y, Blur(), NOISE, kernel, (1, 96, 96)),
            Problem(
                y.where(mask > 0, 1), Chain(operators=[Blur(), Mask()]), NOISE, kernel | {"mask": mask}, (1, 96, 96)
            ),
        )
    )
    assert scratched.details["method"] == "deconvolution"
    scores = [psnr(255 * each.x[0, 0, 8:-8, 8:-8].numpy(), SHARP[part][8:-8, 8:-8]) for each in (whole, scratched)]
    assert scores[1] > scores[0] - 1


def test_a_shake_whose_scene_goes_on_past_the_edges_does_not_ring_there():
    part = np.s_[50:146, 50:146]
    y, kernel = scanned(SHAKEN[part])[None] / 255, {"kernel": torch.tensor(HOOK).float()[None]}
    mirrored, open_edged = (
        solve(load_prior("builtin:photo"), Problem(y, each, NOISE, kernel, (1, 96, 96)), Auto(), seed=0, ids="a")
        for each in (Blur(), Blur(open_edges=True))
    )
    edges = np.pad(np.zeros((80, 80), bool), 8, constant_values=True)
    scores = [psnr(255 * each.x[0, 0].numpy()[edges], SHARP[part][edges]) for each in (mirrored, open_edged)]
    assert scores[1] > scores[0] + 0.5
    assert open_edged.residual < 1.2 < mirrored.residual


def test_a_long_shake_of_a_large_scan_is_traced_on_a_smaller_copy():
    large, hook = ndimage.zoom(data.camera()[40:300, 120:380].astype(float), 3, order=1), np.kron(HOOK, np.ones((5, 5)))
    shaken = signal.fftconvolve(large, hook / hook.sum(), mode="valid")
    damage = found(shaken)
    assert damage.findings["blur"].measures["kernel_reduced_by"] > 1
    assert likeness(damage.tensors["kernel"].numpy(), hook) > 0.9


def test_a_found_blur_is_undone_in_an_enlarged_picture_up_to_its_edges():
    y, truth = with_noise(SOFT[:128, :128], 1.5), SHARP[:128, :128]
    result = reconstruct(y[None] / 255, {"kind": "downsample", "factor": 2}, repair=["noise", "blur"])
    assert result.details["found"]["blur"]["sigma"] == pytest.approx(1.5, rel=0.15)
    assert psnr(255 * result.x.reshape(128, 2, 128, 2).mean(axis=(1, 3)), truth) > psnr(y, truth) + 2


def test_too_wide_a_stated_blur_does_not_make_texture_count_as_noise():
    known = Damage(Blur(sigma=1.5), {}, Gaussian(sigma=0))
    assert with_faint_noise(scanned(data.grass()), known) is known
