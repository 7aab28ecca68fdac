"""CT and MRI give the CPU's results on a GPU, where the projector has no matrix."""

import pytest
import torch

from pipeline import reconstruct
from tests.gpu.checks import assert_near
from tests.inverse.test_scanners import batch
from tests.support import small_prior


@pytest.mark.parametrize(("name", "samples"), [("ct", 2), ("mri", 1)])
def test_a_scan_is_reconstructed_as_on_the_cpu(cuda, name, samples):
    operator, x, tensors = batch(name)
    y, own = operator(x[:, :1], tensors)[0].float(), {column: each[0] for column, each in tensors.items()}
    keys = {"tensors": own, "solver": {"steps": 1}, "samples": samples, "precision": "fp32"}
    on_gpu, on_cpu = (
        reconstruct(y.to(device), operator, 0.05, small_prior(), **keys).x for device in (cuda, torch.device("cpu"))
    )
    assert_near(on_gpu, on_cpu, 1e-3)
