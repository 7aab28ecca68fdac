"""The rules that the simulated device enforces. On a GPU, these tests show that they are CUDA's."""

import pytest
import torch
import torch.nn.functional as F

from tests.gpu.checks import never_waiting

MISTAKES = {
    "sum": lambda x: x + torch.ones(2, 2),
    "concatenation": lambda x: torch.cat([x, torch.ones(2, 2)]),
    "into a number on the CPU": lambda x: torch.zeros(()).add_(x.sum()),
    "indexing the CPU's tensor": lambda x: torch.ones(3)[x.long()],
    "a layer left on the CPU": lambda x: torch.nn.Linear(2, 2)(x),
    "numpy": lambda x: x.numpy(),
    "the CPU's generator": lambda x: torch.randn(2, generator=torch.Generator(), device=x.device),
    "the GPU's generator": lambda x: torch.randn(2, generator=torch.Generator(x.device)),
}
WAITS = {
    "item": lambda x: x.sum().item(),
    "bool": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "copy back": lambda x: x.cpu(),
    "copy there": lambda x: torch.tensor([1.0, 2.0], device=x.device),
    "mask": lambda x: x[x > 0],
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mixing_the_gpu_with_the_cpu_raises(cuda, name):
    with pytest.raises((RuntimeError, TypeError), match="device"):
        MISTAKES[name](torch.ones(2, 2, device=cuda))


def test_numbers_and_indices_may_come_from_the_cpu(cuda):
    x = torch.arange(4.0, device=cuda)
    result = x[torch.tensor([3, 1])] * torch.tensor(2.0)
    assert (result.device, result.tolist()) == (cuda, [6, 2])


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_is_noticed(cuda, name):
    x = torch.ones(2, 2, device=cuda)
    WAITS[name](x)
    with never_waiting(), pytest.raises(RuntimeError, match="synchronizing"):
        WAITS[name](x)


def test_under_autocast_a_convolution_is_bf16_and_a_group_norm_is_fp32_in_nchw(cuda):
    x = torch.ones(2, 4, 3, 3, device=cuda).contiguous(memory_format=torch.channels_last)
    with torch.autocast("cuda", torch.bfloat16):
        convolved = F.conv2d(x, x.new_ones(4, 4, 1, 1))
        normed = F.group_norm(convolved, 2)
    assert (convolved.dtype, normed.dtype, normed.is_contiguous()) == (torch.bfloat16, torch.float32, True)
