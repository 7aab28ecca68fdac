"""`pipeline.reconstruct` and `Prior.sample`."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pipeline
from pipeline import BadRow, Refused, reconstruct
from pipeline.inverse.noise import Gaussian
from pipeline.inverse.operators import Identity
from pipeline.inverse.problem import Problem
from pipeline.inverse.solve import solve
from pipeline.inverse.solvers import Auto
from pipeline.networks.acceleration.borrowing import in_batches
from tests.support import code_blocks, crop, noisy_row, photograph, results, small_prior, write_rows

PRIOR, QUICK, BLUR = small_prior(), {"steps": 2}, {"kind": "blur", "sigma": 1}
Y = np.stack([crop(0), crop(5)])


def quick(y, operator=None, noise=0.05, prior=PRIOR, **more):
    return reconstruct(y, operator, noise, prior, **{"solver": QUICK} | more)


def rms(difference):
    return float((difference**2).mean() ** 0.5)


def followed(heading):
    names = {}
    ((_, text),) = code_blocks("python.md", heading)
    exec(text, names)
    return names


def test_the_manuals_three_lines_undo_a_blur():
    names = followed("Three lines")
    assert rms(names["restored"] - names["x"]) < 0.8 * rms(names["y"] - names["x"])


def test_the_manuals_function_beats_least_squares():
    names = followed("A function as the operator")
    least_squares = 0.5 + (names["y"] - 0.5 * names["matrix"].sum(dim=0)) @ names["matrix"].pinverse()
    assert rms(names["restored"] - names["x"]) < 0.5 * rms(least_squares - names["x"].flatten())


def test_the_manuals_samples_are_images():
    images = followed("Drawing samples")["images"]
    assert images.shape == (8, 3, 16, 16)
    assert 0 <= images.min() < images.max() <= 1


def test_neither_ray_nor_mlflow_is_imported_and_dir_shows_the_names():
    program = """
import sys, pipeline
assert {"reconstruct", "load_prior", "restore"} <= set(dir(pipeline)) and "torch" not in sys.modules
import numpy
pipeline.reconstruct(numpy.random.rand(3, 8, 8)).x
pipeline.load_prior("builtin:photo").sample(size=8, sampler={"steps": 1})
assert not {"ray", "mlflow", "pyarrow"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.usefixtures("inline")
def test_a_row_is_restored_and_a_sample_is_drawn_as_by_the_jobs(tmp_path, prior_folder):
    rows, shared = [noisy_row(name, index) for index, name in enumerate("ab")], {"model": prior_folder, "seed": 3}
    source, job = write_rows(tmp_path / "rows.parquet", rows), shared | {"format": "tensor"}
    pipeline.restore(pipeline.RestoreConfig(input=source, output=tmp_path / "x", operator=BLUR, solver=QUICK, **job))
    y = np.reshape([row["y"] for row in rows], (2, 3, 16, 16))
    own, stored = quick(y, BLUR, prior=prior_folder, seed=3, ids=["a", "b"]), results(tmp_path / "x")
    np.testing.assert_allclose(own.x.reshape(2, -1), [stored[name]["x"] for name in "ab"], atol=1e-5)
    assert own.residual == pytest.approx([stored[name]["residual"] for name in "ab"], rel=1e-4)

    pipeline.sample(pipeline.SampleConfig(output=tmp_path / "drawn", count=2, sampler=QUICK, **job))
    drawn = [results(tmp_path / "drawn")[index]["x"] for index in range(2)]
    np.testing.assert_allclose(PRIOR.sample(2, sampler=QUICK, seed=3).flatten(1), drawn, atol=1e-5)


@pytest.mark.parametrize(
    "y",
    [
        Y[0, 0],
        Y[0].astype(np.float16),
        Y.astype(">f8")[..., ::-1],
        Y[:1],
        torch.tensor(Y[0], requires_grad=True),
        torch.tensor(Y).bfloat16(),
        torch.tensor(Y[:, :1]).double(),
    ],
)
def test_the_result_is_of_the_sort_of_y(y):
    result = quick(y, samples=2, solver={"steps": 1})
    for each in (result.x, result.spread):
        assert (type(each), each.dtype, each.shape) == (type(y), y.dtype, y.shape)
    assert isinstance(result.residual, list if y.ndim == 4 else float)


def test_a_function_gives_what_the_same_operator_does_batched_or_not():
    y, keys = F.avg_pool2d(torch.tensor(Y), 2), {"solver": {"kind": "dps", "steps": 3}, "precision": "fp32"}
    expected = quick(y, {"kind": "downsample", "filter": "area"}, **keys).x
    weights = np.full(192, 1.0)
    for function, measured in (
        (lambda x: F.avg_pool2d(x, 2), y),
        (lambda x: F.avg_pool2d(x, 2).view(len(x), -1) @ torch.tensor(weights).diag(), y.flatten(1).double()),
    ):
        for rows in (slice(None), slice(1), 0):
            x = quick(measured[rows], function, x_shape=(3, 16, 16), **keys).x
            torch.testing.assert_close(x.float(), expected[rows], atol=1e-3, rtol=0)


@pytest.mark.parametrize("side", [16, 96])
def test_each_rows_noise_is_estimated_and_what_is_masked_does_not_count(side):
    x, random = photograph(96, 96).transpose(2, 0, 1)[:, :side, :side] / 510 + 0.25, np.random.default_rng(0)
    y = np.stack([x + random.normal(0, sigma, x.shape) for sigma in (0.04, 0.1)])
    mask = np.ones((side, side), bool)
    mask[:4], y[..., :4, :] = False, np.nan
    result = quick(y, noise=None, tensors={"mask": mask}, solver={"steps": 1})
    assert [each["noise"]["sigma"] for each in result.details] == pytest.approx([0.04, 0.1], rel=0.25)
    assert np.isfinite(result.x).all()


def test_a_row_with_its_own_tensors_is_restored_the_same_alone_and_in_a_batch():
    tensors = [{"kernel": np.ones((side, side)) / side**2} for side in (3, 1, 3)]
    together = quick(Y[[0, 1, 1]], tensors=tensors, precision="fp32").x
    for place in (1, 2):
        alone = quick(Y[1], tensors=tensors[place], ids=[place], precision="fp32").x
        np.testing.assert_allclose(together[place], alone, atol=1e-3)


def test_the_prior_y_and_torch_are_left_as_they_were_whatever_mode_the_caller_is_in():
    prior, y = small_prior(), torch.tensor(Y[0])

    def state():
        layers = [type(each) for each in prior.modules()], [each.stride() for each in prior.parameters()]
        return prior.digest(), prior.precision, layers, y.tolist(), torch.get_rng_state().tolist()

    before, plain = state(), quick(y, BLUR, prior=prior, precision="fp32").x
    with torch.inference_mode(), torch.autocast("cpu"):
        assert torch.equal(quick(y.clone(), BLUR, prior=prior, precision="fp32").x, plain)
        prior.sample(sampler=QUICK, precision="bf16")
        assert torch.is_inference_mode_enabled()
        assert torch.is_autocast_enabled("cpu")
    assert state() == before


def test_a_caller_whose_default_type_is_double_gets_the_same_picture_and_keeps_that_default():
    expected = reconstruct(Y[0], BLUR, 0.05, solver=QUICK).x
    torch.set_default_dtype(torch.float64)
    try:
        x = reconstruct(Y[0], BLUR, 0.05, pipeline.load_prior("builtin:photo"), solver=QUICK).x
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_allclose(x, expected, atol=5e-3)


@pytest.mark.parametrize("shape", [(1, 3, 16, 16), (2, 3, 16, 160)])
def test_the_label_reaches_the_network_in_tiles_too(shape):
    prior, y = small_prior(classes=("cat", "dog")), torch.rand(shape, generator=torch.Generator().manual_seed(0))
    seen = set()
    prior.network.register_forward_pre_hook(
        lambda _, given: seen.add((len(given[0]) == len(given[2]), *given[2].unique().tolist()))
    )
    assert quick(y, prior=prior, label="Dog").details[0]["label"] == "Dog"
    assert seen == {(True, 1)}


def test_batches_are_halved_when_memory_runs_out():
    def work(rows):
        if len(rows) > 2:
            raise torch.OutOfMemoryError
        return list(rows)

    assert list(in_batches(work, range(5), 1, torch.device("cpu"))) == [[0, 1], [2, 3], [4]]


@pytest.mark.parametrize(
    ("y", "keys", "message"),
    [
        (Y[0].transpose(1, 2, 0), {}, r"\[channels, height, width\], in that order"),
        (Y.transpose(0, 2, 3, 1), {}, r"\[channels, height, width\], in that order"),
        ((255 * Y).astype(np.uint8), {}, "divide 8-bit values by 255"),
        (255 * Y, {}, "row 0: .*divide 8-bit values by 255"),
        (Y.astype(complex), {}, "real and imaginary"),
        (Y.tolist(), {}, "y is a list"),
        (Y[:0], {}, "holds no measurement"),
        (Y * np.float32([1, np.nan])[:, None, None, None], {}, "row 1: y holds NaN"),
        (Y[:, :2], {}, "has 2 channels, but the prior has 3"),
        (Y, {"operator": "blurr"}, '"blurr" is unknown'),
        (Y, {"operator": {"kind": "blur", "sgima": 1}}, "Did you mean operator.sigma"),
        (Y, {"operator": "blur"}, "needs a kernel. Give it as tensors="),
        (Y, {"operator": BLUR, "tensors": {"kernel": Y[0, 0]}}, "would not use it"),
        (Y, {"operator": np.eye(3)}, "or a function"),
        (Y, {"operator": lambda x: x[..., ::2]}, "as x_shape="),
        (Y, {"operator": lambda x: x.numpy()}, "by torch's operations"),
        (Y, {"operator": lambda x: x.detach()}, "has no gradient"),
        (Y, {"operator": lambda x: x + torch.randn_like(x)}, "add no noise"),
        (Y, {"operator": torch.fft.fft2}, "view_as_real"),
        (Y, {"operator": torch.flatten}, r"function makes \[768\].*x_shape="),
        (Y.ravel(), {"operator": torch.sin}, "Give x_shape="),
        (Y[0].ravel(), {"operator": torch.nn.Flatten(), "x_shape": (3, 16, 16), "noise": None}, "such as noise=0.02"),
        (Y, {"x_shape": (3, 8, 8)}, r"makes \[3, 8, 8\]"),
        (Y, {"noise": -1}, "noise.sigma is -1"),
        (Y, {"noise": [0.1, 0.2]}, "one standard deviation"),
        (Y, {"solver": {"kind": "auto", "zeta": 1}}, "not a setting of the kind auto"),
        (Y, {"ids": ["a"]}, "y is a batch of 2"),
        (Y, {"label": "dog"}, "has no classes"),
        (Y, {"prior": torch.nn.Identity()}, "what load_prior returns"),
    ],
)
def test_a_wrong_input_gets_a_sentence(y, keys, message):
    with pytest.raises((BadRow, Refused), match=message):
        quick(y, **keys)


def test_sample_and_solve_explain_wrong_arguments_too():
    with pytest.raises(Refused, match="count is 0"):
        PRIOR.sample(0)
    with pytest.raises(Refused, match="needs a label"):
        PRIOR.sample(guidance=2)
    with pytest.raises(ValueError, match="one id for each row"):
        solve(
            PRIOR, Problem(torch.tensor(Y), Identity(), Gaussian(sigma=0.1), {}, Y.shape[1:]), Auto(), seed=0, ids=[0]
        )
