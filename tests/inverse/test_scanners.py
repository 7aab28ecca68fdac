"""CT and parallel MRI, against scikit-image and against the Fourier sum written out."""

import json

import numpy as np
import pytest
import torch
from skimage.transform import iradon, radon

from pipeline.errors import BadRow
from pipeline.inverse.noise import Gaussian
from pipeline.inverse.operators import MulticoilMri, Operator, Radon, projector
from pipeline.inverse.problem import Problem
from pipeline.inverse.solvers.conditioning import towards_posterior_mean
from tests.support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:Radon transform")
SCANNERS = {"ct": Radon(views=5), "wide ct": Radon(circle=False, views=4), "mri": MulticoilMri(coils=3, acceleration=2)}
each_scanner = pytest.mark.parametrize("name", SCANNERS)
GEOMETRIES = [(True, (16, 16)), (True, (15, 15)), (False, (16, 16)), (False, (9, 14)), (False, (1, 2))]


def random(*shape):
    return np.random.default_rng(shape).random(shape)


def batch(name):
    """An operator, two images of two channels, and tensors that differ between them."""
    operator, generator = SCANNERS[name], np.random.default_rng(0)
    drawn = [operator.draw((2, 11, 11), {}, generator) for _ in range(2)]
    tensors = {column: torch.stack([row[column] for row in drawn]).double() for column in drawn[0]}
    tensors["sensitivities" if name == "mri" else "angles"][1] += 7
    return operator, torch.tensor(random(2, 2, 11, 11)), tensors


def all_of(operator, x, tensors):
    y = operator(x, tensors)
    back, plain = (each(y, x.shape[1:], tensors) for each in (operator.adjoint, operator.plain_reconstruction))
    return y, back, plain, operator.transfer(tensors, x).expand(len(x), -1, -1, -1)


def parts(values):
    return torch.tensor(np.stack([values.real, values.imag]))[None]


@pytest.mark.parametrize(("circle", "size"), GEOMETRIES, ids=str)
@pytest.mark.parametrize("by_matrix", [True, False])
def test_a_sinogram_is_scikit_images(circle, size, by_matrix, monkeypatch):
    monkeypatch.setattr(projector, "_MOST_MATRIX_SAMPLES", by_matrix * 2**23)
    monkeypatch.setattr(projector, "_SAMPLES_AT_ONCE", 1000)
    x, angles = random(*size), np.array([0, 90, 45, -13.5, 171, 200, 33])
    y = Radon(circle=circle)(torch.tensor(x)[None, None], {"angles": torch.tensor(angles)[None]})
    np.testing.assert_allclose(y[0, 0], radon(x, angles, circle=circle), atol=1e-9)


@pytest.mark.parametrize("circle", [True, False])
@pytest.mark.parametrize("side", [32, 33])
def test_filtered_back_projection_is_scikit_images(circle, side):
    angles, operator = np.linspace(0, 180, 12, endpoint=False), Radon(circle=circle, views=12)
    y = radon(random(side, side), angles, circle=circle)
    x = operator.plain_reconstruction(torch.tensor(y)[None, None], operator.unknown_shape((1, *y.shape)), {})
    # At the very rim, scikit-image cuts the filtered views off.
    np.testing.assert_allclose(x[0, 0, 1:-1, 1:-1], iradon(y, angles, circle=circle)[1:-1, 1:-1], atol=1e-9)


@pytest.mark.parametrize("size", [(6, 8), (7, 5)], ids=str)
@pytest.mark.parametrize("unknown", ["real", "complex"])
def test_k_space_is_the_centred_fourier_sum_and_full_sampling_gives_the_image_back(size, unknown):
    maps, sampling = random(3, *size) * np.exp(6j * random(3, *size)[::-1]), random(*size) < 0.5
    image = random(*size) * (np.exp(5j * random(*size).T.reshape(size)) if unknown == "complex" else 1)
    down, across = (np.exp(-2j * np.pi * np.outer(*[np.arange(n) - n // 2] * 2) / n) / np.sqrt(n) for n in size)
    k, x = down @ (maps * image) @ across, parts(image)[:, : 1 + (unknown == "complex")]
    operator, tensors = MulticoilMri(unknown=unknown), {"sensitivities": parts(maps)}
    y = operator(x, tensors | {"sampling": torch.tensor(sampling)[None]})
    torch.testing.assert_close(y, parts(k * sampling))
    shape, tensors["sampling"] = operator.unknown_shape(y.shape[1:]), torch.ones(1, size[1])
    torch.testing.assert_close(operator.plain_reconstruction(parts(k), shape, tensors), x)


@each_scanner
def test_the_adjoint_is_the_transpose_and_a_row_is_the_same_alone_and_in_a_batch(name):
    operator, x, tensors = batch(name)
    together = all_of(operator, x, tensors)
    for row in range(2):
        own = {column: each[[row]] for column, each in tensors.items()}
        for alone, both in zip(all_of(operator, x[[row]], own), together, strict=True):
            torch.testing.assert_close(alone, both[[row]])
    y = torch.tensor(random(*together[0].shape))
    torch.testing.assert_close((together[0] * y).sum(), (x * operator.adjoint(y, x.shape[1:], tensors)).sum())


@each_scanner
def test_nothing_is_read_to_the_host_and_fp32_agrees_with_fp64(name):
    operator, x, tensors = batch(name)
    on_meta = all_of(operator, x.float().to("meta"), {column: each.to("meta") for column, each in tensors.items()})
    rough = all_of(operator, x.float().contiguous(memory_format=torch.channels_last), tensors)
    for shaped, got, expected in zip(on_meta, rough, all_of(operator, x, tensors), strict=True):
        assert shaped.shape == expected.shape
        torch.testing.assert_close(got, expected.float(), rtol=0, atol=1e-4 * expected.abs().max().item())


@each_scanner
def test_what_degrade_stores_is_what_restore_inverts_and_the_manual_has_every_key(name):
    operator, x, tensors = batch(name)
    read = Operator.parse(json.loads(operator.stored().model_dump_json(exclude_none=True)))
    assert read.needs() == tuple(tensors)
    assert torch.equal(read(x, tensors), operator(x, tensors))
    manual = (ROOT / "docs/operators.md").read_text(encoding="utf-8").splitlines()
    row = next(line for line in manual if line.startswith(f"| `{operator.kind}` |"))
    assert [key for key in type(operator).model_fields if f"`{key}`" not in row] == ["kind"]


@pytest.mark.parametrize(
    ("operator", "x_shape", "shapes", "fault"),
    [
        (Radon(), (1, 4, 4), {}, "needs angles"),
        (Radon(), (1, 4, 4), {"angles": (2, 3)}, r"angles_shape is \[2, 3\]"),
        (Radon(views=3), (1, 4, 6), {}, "Set circle=false"),
        (Radon(views=3, circle=False), (1, 1, 60_000), {}, "the limit is"),
        (MulticoilMri(), (3, 4, 6), {}, "1 or 2 channels"),
        (MulticoilMri(unknown="complex"), (1, 4, 6), {}, "needs 2 channels"),
        (MulticoilMri(), (1, 4, 6), {"sensitivities": (3, 4, 6, 2)}, r"must be \[2, coils, 4, 6\]"),
        (MulticoilMri(), (1, 4, 6), {"sensitivities": (3, 4, 6), "sampling": (4,)}, r"\[4, 1\] for whole rows"),
    ],
)
def test_a_shape_that_does_not_fit_is_a_bad_row(operator, x_shape, shapes, fault):
    with pytest.raises(BadRow, match=fault):
        operator(torch.zeros(1, *x_shape), {column: torch.ones(1, *shape) for column, shape in shapes.items()})


@pytest.mark.parametrize(
    ("operator", "tensors", "fault"),
    [
        (Radon(), {"angles": [0, 0.79, 1.57, 2.36, 3.1]}, "seem to be in radians"),
        (MulticoilMri(), {"sampling": [0, 0.5], "sensitivities": [1]}, "other than true and false"),
        (MulticoilMri(), {"sampling": [0, 0], "sensitivities": [1]}, "false everywhere"),
        (MulticoilMri(), {"sampling": [0, 1], "sensitivities": [0]}, "all zero"),
    ],
)
def test_values_that_cannot_be_used_are_a_bad_row(operator, tensors, fault):
    with pytest.raises(BadRow, match=fault):
        operator.check({column: torch.tensor(values) for column, values in tensors.items()})


@each_scanner
def test_the_inner_solve_converges_to_the_closed_form(name):
    operator, x, tensors = batch(name)
    own = {column: each[:1] for column, each in tensors.items()}
    problem, mean = Problem(operator(x[:1], own), operator, Gaussian(sigma=0.1), own, x.shape[1:]), x[1:]
    matrix = torch.autograd.functional.jacobian(problem.predict, mean).reshape(-1, mean.numel())
    # A variance of 0.04 on [-1, 1] is 0.01 on [0, 1], as the noise's is.
    change = torch.linalg.solve(matrix.T @ matrix + torch.eye(mean.numel()), matrix.T @ problem.misfit(mean).flatten())
    found = (towards_posterior_mean(problem, 2 * mean - 1, 0.04, 50) + 1) / 2
    torch.testing.assert_close(found - mean, change.reshape(mean.shape), rtol=0, atol=1e-4)
