"""The example plugin, and our scanners against deepinv's. These run only where deepinv is installed."""

from typing import ClassVar, Literal

import numpy as np
import pytest
import torch

from pipeline import reconstruct
from pipeline.inverse.operators import MulticoilMri
from tests.support import crop

deepinv = pytest.importorskip("deepinv")
from examples.deepinv_physics import DeepinvPhysics, FanBeam  # noqa: E402

X = torch.tensor(crop(0, 32, 32, channels=1))[None]


class Blurred(DeepinvPhysics):
    kind: Literal["deepinv_blur"] = "deepinv_blur"
    columns: ClassVar[tuple[str, ...]] = ("filter",)

    def physics(self, x_shape, device):
        return deepinv.physics.Blur(padding="circular", device=device)


def error(x, truth=X):
    return (x - truth).square().mean().sqrt()


def test_a_fan_beam_sinogram_of_deepinv_is_reconstructed():
    y = FanBeam(views=16).physics(X.shape[1:], "cpu").A(X)
    keys = {"x_shape": X.shape[1:], "solver": {"steps": 3}}
    result = reconstruct(y, {"kind": "fan_beam", "views": 16}, 0.002 * y.mean(), **keys)
    assert error(result.x) < 0.5 * X.std()
    assert result.details[0]["flags"] == []


def test_each_row_gives_the_physics_its_own_tensor():
    filters = torch.stack([torch.eye(5), torch.eye(5).flip(0)])[:, None] / 5
    y = deepinv.physics.Blur(filters, padding="circular").A(X.repeat(2, 1, 1, 1))
    x = reconstruct(y, "deepinv_blur", 0.001, tensors=[{"filter": each} for each in filters], solver={"steps": 3}).x
    assert max(error(x[0]), error(x[1])) < 0.6 * error(y)


def test_multicoil_mri_is_deepinvs():
    x = torch.cat([X, X.flip(2)], dim=1)[..., :31]
    tensors = {
        name: each[None] for name, each in MulticoilMri().draw(x.shape[1:], {}, np.random.default_rng(0)).items()
    }
    maps, mask = torch.complex(*tensors["sensitivities"].unbind(1)), tensors["sampling"].expand(32, 31)
    torch.testing.assert_close(MulticoilMri()(x, tensors), deepinv.physics.MultiCoilMRI(mask, maps).A(x))
