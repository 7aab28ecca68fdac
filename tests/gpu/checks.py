from contextlib import contextmanager

import torch


@contextmanager
def never_waiting():
    """Any wait for the GPU raises."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def assert_near(on_gpu, on_cpu, tolerance=1e-4):
    """To this fraction of the CPU's largest value."""
    assert on_gpu.is_cuda
    torch.testing.assert_close(on_gpu.cpu(), on_cpu, rtol=0, atol=tolerance * on_cpu.abs().max().item())
