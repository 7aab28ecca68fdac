"""What `auto` chooses for a row, and that every source gets the same choice."""

import json
from dataclasses import replace
from typing import Literal

import numpy as np
import pytest
import torch
from PIL import Image

import pipeline
from pipeline.cli import main
from pipeline.diffusion.sde import VP
from pipeline.inference.engine.worker import WorkerContext
from pipeline.inference.tasks.restore_image import ImageRestorer
from pipeline.inverse import windows
from pipeline.inverse.estimators import ESTIMATORS
from pipeline.inverse.estimators.base import Estimate
from pipeline.inverse.noise import Gaussian, Grain, Poisson
from pipeline.inverse.operators import Blur, Chain, Downsample, Greyscale, Identity, Mask
from pipeline.inverse.plan import PriorFacts
from pipeline.inverse.problem import Problem
from pipeline.inverse.solve import solve
from pipeline.inverse.solvers import Auto
from tests.support import photograph, pixels, psnr, results, small_prior, with_noise, write_rows

NOISE, EXACT, GRAIN = (
    Gaussian(sigma=0.04),
    Gaussian(sigma=0),
    Grain(sigma=0.04, spectrum=[[4, 3, 2, 1, 1, 0, 0, 0]] * 3),
)
GREY_GRAIN = Grain(sigma=0.04, spectrum=GRAIN.spectrum[:1])
CLEAN = photograph(48, 64)
SCRATCHED = np.abs(np.subtract(*np.indices((48, 64)))) >= 2


class Dimmed(Mask):
    kind: Literal["test_plan_dimmed"] = "test_plan_dimmed"

    def __call__(self, x, tensors):
        return super().__call__(x, tensors) / 2


def problem_of(operator, noise, observed=SCRATCHED, levels=CLEAN):
    x, tensors = torch.tensor(levels).permute(2, 0, 1)[None] / 255, {"mask": torch.tensor(observed)[None].float()}
    return Problem(operator(x, tensors), operator, noise, tensors, tuple(x.shape[1:]))


def names(stages):
    return " ".join(each["name"] + (f"({names(each['stages'])})" if "stages" in each else "") for each in stages)


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        (problem_of(Identity(), EXACT), ""),
        (problem_of(Identity(), NOISE, levels=CLEAN // 2 + 9), "denoise"),
        (problem_of(Identity(), NOISE, levels=with_noise(CLEAN, 60)), "denoise unclip"),
        (problem_of(Mask(), GRAIN, np.ones((48, 64))), "denoise_grain"),
        (problem_of(Identity(), Poisson(peak=50)), "wiener_start anneal"),
        (problem_of(Mask(), EXACT), "wiener_start pnp_admm restore_observed()"),
        (problem_of(Mask(), GRAIN), "wiener_start anneal restore_observed(denoise_grain)"),
        (problem_of(Chain(operators=(Mask(), Identity())), EXACT), "wiener_start pnp_admm restore_observed()"),
        (problem_of(Mask(), NOISE, ~SCRATCHED), "wiener_start anneal"),
        (problem_of(Mask(), Gaussian(sigma=0.004), ~SCRATCHED), "wiener_start pnp_admm restore_observed()"),
        (problem_of(Greyscale(), GREY_GRAIN), "denoise_measurement(denoise_grain) wiener_start pnp_admm"),
        (problem_of(Blur(sigma=1), GREY_GRAIN), "wiener_start anneal"),
        (problem_of(Dimmed(), NOISE), "wiener_start anneal"),
        (problem_of(Blur(sigma=1), GRAIN), "denoise_measurement(denoise_grain) wiener_start anneal"),
        (problem_of(Downsample(), GRAIN), "denoise_measurement(denoise_grain) wiener_start pnp_admm"),
    ],
    ids=lambda each: each if isinstance(each, str) else f"{each.operator.kind}, {each.noise.kind}",
)
def test_the_stages_follow_from_the_damage(problem, expected):
    (plan,) = Auto().plans(problem, PriorFacts(VP(), patches=True))
    assert names(json.loads(json.dumps(plan.record()))["plan"]["stages"]) == expected


@pytest.mark.parametrize(
    ("operator", "noise"), [(Mask(), NOISE), (Identity(), NOISE), (Blur(sigma=1), GRAIN)], ids=lambda each: each.kind
)
def test_a_folder_parquet_and_python_give_the_same_picture_and_plan(operator, noise, inline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    levels, masked = with_noise(CLEAN * 1.3, 10), operator.kind == "mask"
    for folder, picture in {"scans": levels, "masks": ~SCRATCHED}.items():
        (tmp_path / folder).mkdir()
        Image.fromarray(picture).save(tmp_path / folder / "a.png")
    problem = replace(problem_of(operator, noise), y=problem_of(Identity(), noise, levels=levels).y)
    row = {"id": "a.png", "y": problem.y.flatten().tolist(), "y_shape": [3, 48, 64]}
    mask = {"mask": SCRATCHED.ravel().tolist(), "mask_shape": [48, 64]} if masked else {}
    write_rows(tmp_path / "rows.parquet", [row | mask])
    shared = {"operator": operator, "noise": noise, "precision": "fp32"}
    pipeline.restore(pipeline.RestoreConfig(input="scans", output="files", masks="masks" if masked else None, **shared))
    pipeline.restore(pipeline.RestoreConfig(input="rows.parquet", output="rows", **shared))

    solution = solve(pipeline.load_prior("builtin:photo"), problem, Auto(), seed=0, ids=["a.png"])
    for stored in (results(output)["a.png"] for output in ("files", "rows")):
        assert json.loads(stored["details"])["solver"] == solution.details
        assert np.abs(pixels(stored) - 255 * solution.x[0].clamp(0, 1).numpy()).max() < 0.6


@pytest.mark.parametrize("window", [16, 1024])
def test_a_row_with_few_holes_is_the_same_alone_and_beside_rows_with_others(window, monkeypatch):
    monkeypatch.setattr(windows, "SIDE", window)
    masks = [SCRATCHED, ~SCRATCHED, SCRATCHED[::-1].copy()]
    rows = [problem_of(Mask(), NOISE, each, with_noise(CLEAN, 10)) for each in masks]
    for row in rows:
        row.y[~row.observed] = torch.nan
    y, mask = torch.cat([row.y for row in rows]), torch.cat([row.tensors["mask"] for row in rows])
    together = solve(small_prior(), replace(rows[0], y=y, tensors={"mask": mask}), Auto(steps=2), seed=0, ids="abc")
    assert together.details_of("a") != together.details_of("b")
    for x, row, name in zip(together.x, rows, "abc", strict=True):
        alone = solve(small_prior(), row, Auto(steps=2), seed=0, ids=name)
        torch.testing.assert_close(x, alone.x[0], atol=1e-3, rtol=0)
        assert together.details_of(name) == alone.details


@pytest.mark.parametrize("channels", [3, 1])
def test_a_window_without_holes_is_denoised_too_where_most_of_the_picture_is_missing(channels, monkeypatch):
    monkeypatch.setattr(windows, "SIDE", 32)
    clean, observed = CLEAN[..., :channels], np.indices((48, 64))[1] < 32
    problem = problem_of(Mask(), Gaussian(sigma=0.1), observed, with_noise(clean, 25))
    x = solve(small_prior(), problem, Auto(steps=4), seed=0, ids="a").x[0].permute(1, 2, 0).numpy()
    assert psnr(255 * x[:, :32], clean[:, :32]) > psnr(with_noise(clean, 25), clean) + 2


@pytest.mark.parametrize(("sharpen", "noise", "channels"), [(True, NOISE, 3), (False, NOISE, 3), (False, EXACT, 1)])
def test_a_window_without_holes_costs_no_more_than_denoising(sharpen, noise, channels, monkeypatch):
    monkeypatch.setattr(windows, "SIDE", 16)
    monkeypatch.setattr(windows, "_CONTEXT", 0)
    monkeypatch.setattr("pipeline.inverse.solvers.auto.constants.LARGE_SIDE", 8)
    prior, observed, calls = small_prior(), np.arange(48 * 64).reshape(48, 64) < 48 * 64 - 1, []
    prior.network.register_forward_hook(lambda *_: calls.append(1))
    solve(prior, problem_of(Mask(), noise, observed, CLEAN[..., :channels]), Auto(sharpen=sharpen), seed=0, ids="a")
    assert 5 <= len(calls) - (11 if noise.sigma else 0) <= 8


def test_grain_is_removed_from_a_grey_picture_before_it_is_coloured():
    clean, prior = problem_of(Greyscale(), GREY_GRAIN), pipeline.load_prior("builtin:photo")
    y = GREY_GRAIN.corrupt(clean.y, np.random.default_rng(0))
    as_grain, as_white = (
        clean.misfit(solve(prior, replace(clean, y=y, noise=noise), Auto(), seed=0, ids="a").x).norm()
        for noise in (GREY_GRAIN, NOISE)
    )
    assert as_grain < as_white


def test_a_subclass_that_measures_something_else_inherits_no_declaration():
    like = torch.zeros(1, 3, 4, 4)
    assert (Mask().copies_pixels(), Mask().pixelwise, Mask().transfer({}, like).item()) == (True, True, 1)
    assert (Dimmed().copies_pixels(), Dimmed().pixelwise, Dimmed().transfer({}, like)) == (False, False, None)


def test_a_subclass_of_auto_has_its_own_method_called_with_the_plan_that_suits_the_prior():
    class Inverted(Auto):
        def restore(self, *arguments):
            return 1 - super().restore(*arguments)

    prior, problem = pipeline.load_prior("builtin:photo"), problem_of(Downsample(), EXACT)
    plain, inverted = (solve(prior, problem, kind(steps=2), seed=0, ids="a").x for kind in (Auto, Inverted))
    torch.testing.assert_close(1 - inverted, plain)


def test_an_estimator_is_added_by_listing_it_and_what_is_stated_wins(monkeypatch):
    def soft_focus(y, damage):
        return Estimate(replace(damage, operator=Blur(sigma=2)), 0.5) if damage.operator is None else None

    monkeypatch.setitem(ESTIMATORS, "blur", soft_focus)
    context, y = WorkerContext(small_prior(), torch.device("cpu"), print), problem_of(Identity(), NOISE).y[0].numpy()
    found, stated = (
        ImageRestorer(Auto(steps=1), operator, NOISE, {}, 1, 1, None, 0, repair=("blur",))(
            "a", y, None, context
        ).details
        for operator in (None, Blur(sigma=1))
    )
    assert (found["operator"]["sigma"], found["confidence"]) == (2, {"blur": 0.5})
    assert (stated["operator"]["sigma"], "confidence" in stated) == (1, False)


def test_an_output_begun_under_another_plan_version_keeps_its_rows_goes_on_and_says_so(inline, tmp_path, capsys):
    (tmp_path / "scans").mkdir()
    for name in "ab":
        Image.fromarray(with_noise(CLEAN, 10)).save(tmp_path / "scans" / f"{name}.png")
    command, file = ["restore", f"input={tmp_path}/scans", f"output={tmp_path}/out"], tmp_path / "out/_scorepipe.json"
    assert main([*command, "limit=1"]) == main([*command, "limit=1"]) == 0
    assert "was begun with" not in capsys.readouterr().err
    first, manifest = results(tmp_path / "out")["a.png"], json.loads(file.read_text())
    del manifest["plan_version"]  # As the first release wrote it.
    file.write_text(json.dumps(manifest))
    assert main(command) == 0
    assert "begun with version 1 of the solver's plans, and goes on with version 5" in capsys.readouterr().err
    rows = results(tmp_path / "out")
    assert (rows["a.png"], rows["b.png"]["status"]) == (first, "ok")
