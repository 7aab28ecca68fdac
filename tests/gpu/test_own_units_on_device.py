import pytest
import torch

from pipeline import reconstruct
from pipeline.networks.prior import Prior
from tests.gpu.checks import assert_near
from tests.support import crop, small_prior


@pytest.mark.parametrize(
    ("operator", "noise"), [(None, {"kind": "poisson", "peak": 0.1}), (lambda x: x.square() / 4000, 50)]
)
def test_a_problem_in_own_units_is_converted_and_solved_on_the_gpu(cuda, operator, noise):
    plain, y = small_prior(), 100 + 3900 * torch.tensor(crop(0, 8, 8))
    prior = Prior(plain.card.model_copy(update={"range": (100.0, 4000.0)}), plain.network)

    def on(device):
        return reconstruct(y.to(device), operator, noise, prior, solver={"steps": 1}, precision="fp32").x / 3900

    assert_near(on(cuda), on("cpu"), 1e-2)
