"""These tests run on a GPU where there is one, and on the simulated device elsewhere."""

import pytest
import torch

from pipeline.networks.acceleration.optimise import set_up_cuda
from tests.simulated_cuda import simulated_cuda


@pytest.fixture
def cuda():
    if torch.cuda.is_available():
        set_up_cuda()
        # Timing every algorithm for every small shape would take most of the run.
        torch.backends.cudnn.benchmark = False
        yield torch.device("cuda", 0)
    else:
        with simulated_cuda() as device:
            yield device


@pytest.fixture(autouse=True)
def _short_inner_solves(monkeypatch):
    """Each operation of the simulated device is slow."""
    if not torch.cuda.is_available():
        monkeypatch.setattr("pipeline.inverse.solvers.conditioning._ITERATIONS", 5)
        monkeypatch.setattr("pipeline.inverse.solvers.nonlinear._ITERATIONS", 4)
        monkeypatch.setattr("pipeline.inverse.solvers.auto.constants.RAAR_REFLECTIONS", 2)
        monkeypatch.setattr("pipeline.inverse.solvers.auto.constants.RAAR_STARTS", 2)
