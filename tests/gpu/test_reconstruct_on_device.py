"""`reconstruct` works where y is, and `sample` where the prior is."""

import pytest
import torch

from pipeline import reconstruct
from tests.gpu.checks import assert_near
from tests.support import crop, small_prior


@pytest.mark.parametrize("as_function", [False, True])
def test_y_on_a_gpu_is_restored_there_and_the_prior_stays_where_it_was(cuda, as_function):
    prior, y, mask = small_prior(classes=("a", "b")), torch.tensor(crop(0, 8, 8)), torch.ones(8, 8)
    mask[2, 3] = 0

    def on(device):
        there = mask.to(device)
        keys = {"operator": lambda x: x * there, "noise": 0.05} if as_function else {"tensors": {"mask": there}}
        return reconstruct(y.to(device), prior=prior, solver={"steps": 1}, label="b", precision="fp32", **keys).x

    tf32 = torch.backends.cudnn.allow_tf32
    assert_near(on(cuda), on("cpu"), 1e-3)
    assert all(each.is_cpu for each in prior.parameters())
    assert torch.backends.cudnn.allow_tf32 == tf32


def test_a_prior_on_a_gpu_draws_the_cpus_samples_there(cuda):
    keys = {"size": 8, "sampler": {"steps": 2}, "precision": "fp32"}
    assert_near(small_prior().to(cuda).sample(2, **keys), small_prior().sample(2, **keys), 1e-3)
