"""What every operator promises to the jobs and the solvers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from examples.mri import Mri
from pipeline.errors import BadRow
from pipeline.inverse import operators
from pipeline.inverse.operators import Blur, Greyscale, Mask, Operator

ROOT = Path(__file__).parents[2]


def chain(*members):
    return {"kind": "chain", "operators": list(members)}


LINEAR = {
    "identity": "identity",
    "gaussian": {"kind": "blur", "sigma": 1.5, "size": 9},
    "wide-gaussian": {"kind": "blur", "sigma": 4, "boundary": "circular"},
    "kernel": "blur",
    "motion": "motion_blur",
    "bicubic": "downsample",
    "area": {"kind": "downsample", "factor": 3, "filter": "area"},
    "mask": "mask",
    "box": "box_mask",
    "random": "random_mask",
    "greyscale": "greyscale",
    "bayer": {"kind": "bayer", "pattern": "gbrg"},
    "camera": chain("motion_blur", "downsample", "random_mask", "bayer"),
    "mri": "mri",
}
SCANNERS = {operators.Radon, operators.MulticoilMri}
"""Their measurements are not pictures, so `test_scanners.py` holds them to these promises."""
NONLINEAR = {
    "saturation": "saturation",
    "rescale": {"kind": "rescale", "slope": 0.8, "intercept": 0.1},
    "jpeg": {"kind": "jpeg", "quality": 20},
    "fourier": {"kind": "fourier_magnitude", "oversampling": 1.5},
    "compressed": chain("blur", "saturation", {"kind": "jpeg", "subsample_chroma": False}),
}
OPERATORS = {name: Operator.parse(value) for name, value in (LINEAR | NONLINEAR).items()}
each_operator = pytest.mark.parametrize("name", OPERATORS)
sides = st.integers(1, 19)
quick = settings(derandomize=True, deadline=None, database=None, max_examples=12)


def batch(name, height, width, rows=3, channels=3, dtype=torch.float64):
    """An operator, images, and tensors that differ from row to row."""
    operator, generator = OPERATORS[name], np.random.default_rng(0)
    shape = (1 if name == "mri" else channels, height, width)
    drawn = []
    for _ in range(rows):
        supplied = {}
        if name == "mask":
            supplied["mask"] = torch.tensor(generator.random((height, width)) < 0.7).float()
        if name in ("kernel", "compressed"):
            supplied["kernel"] = torch.tensor(generator.random((4, 3)) / 6)
        drawn.append(operator.draw(shape, supplied, generator))
    tensors = {column: torch.stack([row[column] for row in drawn]).to(dtype) for column in operator.needs()}
    return operator, torch.tensor(generator.random((rows, *shape)), dtype=dtype), tensors


def value_and_gradient(operator, x, tensors):
    x = x.detach().requires_grad_()
    y = operator(x, tensors)
    return y.detach(), torch.autograd.grad(y.pow(3).mean(dim=(1, 2, 3)).sum(), x)[0]


def test_these_tests_reach_every_kind():
    exported = [getattr(operators, name) for name in operators.__all__ if name not in ("AnyOperator", "Operator")]
    assert {type(operator) for operator in OPERATORS.values()} | SCANNERS == {*exported, Mri}


@pytest.mark.parametrize("name", LINEAR)
@quick
@given(sides, sides)
def test_adjoint_is_the_transpose(name, height, width):
    operator, x, tensors = batch(name, height, width)
    forward = operator(x, tensors)
    y = torch.tensor(np.random.default_rng(1).standard_normal(forward.shape))
    back = operator.adjoint(y, x.shape[1:], tensors)
    torch.testing.assert_close((forward * y).sum((1, 2, 3)), (x * back).sum((1, 2, 3)), rtol=1e-10, atol=1e-10)


@each_operator
def test_operator_knows_whether_it_is_linear(name):
    operator, x, tensors = batch(name, 9, 14)
    y = operator(x, tensors)
    mixed = operator(2 * x - 3 * x.flip(2), tensors)
    assert operator.linear() is torch.allclose(mixed, 2 * y - 3 * operator(x.flip(2), tensors))


@each_operator
def test_row_is_measured_the_same_alone_and_in_a_batch(name):
    operator, x, tensors = batch(name, 33, 47, dtype=torch.float32)
    y, gradient = value_and_gradient(operator, x, tensors)
    for row in range(len(x)):
        alone = value_and_gradient(operator, x[[row]], {column: each[[row]] for column, each in tensors.items()})
        torch.testing.assert_close(alone[0], y[[row]])
        torch.testing.assert_close(alone[1], gradient[[row]], rtol=0, atol=1e-4 * gradient.abs().max().item())


@each_operator
def test_nan_in_one_row_leaves_its_neighbours_alone(name):
    operator, x, tensors = batch(name, 9, 14, dtype=torch.float32)
    before = operator(x, tensors)[1:].clone()
    x[0] = torch.nan
    assert torch.equal(operator(x, tensors)[1:], before)


@each_operator
@pytest.mark.parametrize("size", [(1, 1), (1, 6), (7, 2), (33, 47)], ids=str)
def test_float32_channels_last_agrees_with_float64(name, size):
    operator, x, tensors = batch(name, *size)
    exact = value_and_gradient(operator, x, tensors)
    rough = value_and_gradient(operator, x.float().contiguous(memory_format=torch.channels_last), tensors)
    for got, expected in zip(rough, exact, strict=True):
        torch.testing.assert_close(got, expected.float(), rtol=1e-4, atol=1e-4 * expected.abs().max().item())


@pytest.mark.parametrize("name", [name for name in OPERATORS if name not in ("greyscale", "bayer", "camera", "mri")])
@pytest.mark.parametrize("size", [(1, 1), (9, 14)], ids=str)
def test_one_channel_is_measured_like_grey_in_three(name, size):
    operator, x, tensors = batch(name, *size, channels=1)
    torch.testing.assert_close(operator(x, tensors), operator(x.repeat(1, 3, 1, 1), tensors)[:, :1])


@each_operator
@pytest.mark.parametrize("size", [(2, 1), (33, 47)], ids=str)
def test_calls_never_read_to_the_host(name, size):
    operator, x, tensors = batch(name, *size, dtype=torch.float32)
    on_meta = {column: each.to("meta") for column, each in tensors.items()}
    y, gradient = value_and_gradient(operator, x.to("meta"), on_meta)
    assert (y.shape, gradient.shape) == (operator(x, tensors).shape, x.shape)
    observed = operator.observed(y, on_meta)
    assert observed is None or observed.expand_as(y).is_meta


@each_operator
def test_what_degrade_stores_is_what_restore_inverts(name):
    operator, x, tensors = batch(name, 12, 18)
    read = Operator.parse(json.loads(operator.stored().model_dump_json(exclude_none=True)))
    assert read == operator.stored()
    assert read.needs() == tuple(tensors)
    read.check({column: each[0] for column, each in tensors.items()})
    y = operator.simulate(x, tensors)
    assert torch.equal(read.simulate(x, tensors), y)
    assert read(x, tensors).shape == y.shape
    assert read.unknown_shape(tuple(y.shape[1:])) == x.shape[1:]


@each_operator
def test_every_setting_is_described_in_help_and_in_the_manual(name):
    operator, manual = OPERATORS[name], (ROOT / "docs/operators.md").read_text(encoding="utf-8")
    fields = type(operator).model_fields
    assert [key for key, field in fields.items() if not field.description] == ["kind"]
    if name == "mri":
        assert (ROOT / "examples/mri.py").read_text(encoding="utf-8") in manual
    else:
        row = next(line for line in manual.splitlines() if line.startswith(f"| `{operator.kind}` |"))
        assert [key for key in fields if f"`{key}`" not in row] == ["kind"]


def test_grayscale_is_stored_as_greyscale():
    assert Operator.parse({"kind": "Grayscale"}).model_dump() == Greyscale().model_dump() == {"kind": "greyscale"}


@pytest.mark.parametrize(
    ("kind", "values", "fault"),
    [
        ("blur", {"sigma": 1e9}, "less than or equal to 128"),
        ("blur", {"sigma": 0}, "greater than or equal to 0.01"),
        ("blur", {"sigma": float("nan")}, "finite"),
        ("blur", {"sigma": 1, "size": 10**9 + 1}, "less than or equal to 1025"),
        ("blur", {"sigma": 1, "size": 4}, "odd size, such as 5"),
        ("blur", {"size": 5}, "no sigma"),
        ("blur", {"boundary": "zero"}, "'reflect' or 'circular'"),
        ("motion_blur", {"size": 10**9}, "less than or equal to 1025"),
        ("downsample", {"factor": 10**9}, "less than or equal to 64"),
        ("downsample", {"factor": 2.5}, "integer"),
        ("box_mask", {"side": 16}, "less than 1"),
        ("random_mask", {"missing": 70}, "less than 1"),
        ("bayer", {"pattern": "rgb"}, "'rggb'"),
        ("saturation", {"gain": 1e39}, "less than or equal to 1000"),
        ("jpeg", {"quality": 101}, "less than or equal to 100"),
        ("fourier_magnitude", {"oversampling": 10**9}, "less than or equal to 4"),
    ],
)
def test_setting_past_a_limit_is_refused(kind, values, fault):
    with pytest.raises(ValidationError, match=fault):
        Operator.parse({"kind": kind, **values})


@pytest.mark.parametrize(
    ("kind", "channels", "shapes", "fault"),
    [
        ("mask", 3, {}, "needs a mask"),
        ("mask", 3, {"mask": (6, 4)}, r"mask_shape is \[6, 4\].*\[4, 6\]"),
        ("mask", 3, {"mask": (1, 6)}, r"mask_shape is \[1, 6\].*\[4, 6\]"),
        ("mask", 3, {"mask": (3, 4, 6)}, r"mask_shape is \[3, 4, 6\]"),
        ("blur", 3, {}, "needs a kernel"),
        ("blur", 3, {"kernel": (9,)}, r"kernel_shape is \[9\]"),
        ("blur", 3, {"kernel": (0, 3)}, r"kernel_shape is \[0, 3\]"),
        ("blur", 3, {"kernel": (1, 1026)}, "at most 1025"),
        ("greyscale", 1, {}, r"\[3, 4, 6\].*\[1, 4, 6\]"),
        ("bayer", 4, {}, r"\[3, 4, 6\].*\[4, 4, 6\]"),
        ("jpeg", 2, {}, r"1 or 3 channels.*\[2, 4, 6\]"),
        ("mri", 3, {"lines": (6,)}, r"one channel.*\[3, 4, 6\]"),
        ("mri", 1, {"lines": (4,)}, r"lines_shape is \[4\].*\[6\]"),
    ],
)
def test_shape_that_does_not_fit_is_a_bad_row(kind, channels, shapes, fault):
    tensors = {column: torch.ones(1, *shape) for column, shape in shapes.items()}
    with pytest.raises(BadRow, match=fault):
        Operator.parse(kind)(torch.zeros(1, channels, 4, 6), tensors)


@pytest.mark.parametrize(
    ("kind", "y_shape"), [("downsample", (4, 6)), ("fourier_magnitude", (24,)), ("greyscale", (3, 4, 6))]
)
def test_measurement_that_the_operator_cannot_make_is_a_bad_row(kind, y_shape):
    with pytest.raises(BadRow, match="y_shape is"):
        Operator.parse(kind).unknown_shape(y_shape)


@pytest.mark.parametrize(
    ("operator", "values", "fault"),
    [
        (Blur(), [0, 0], "kernel is all zero"),
        (Blur(), [1, torch.inf], "kernel holds NaN or infinity"),
        (OPERATORS["compressed"], [1, torch.nan], "kernel holds NaN or infinity"),
        (Mask(), [0, 0], "mask is false everywhere"),
        (Mask(), [1, 0.5], "other than true and false"),
        (OPERATORS["box"], [0, 255], "other than true and false"),
    ],
)
def test_values_that_cannot_be_used_are_a_bad_row(operator, values, fault):
    with pytest.raises(BadRow, match=fault):
        operator.check({operator.needs()[0]: torch.tensor([values], dtype=torch.float32)})
