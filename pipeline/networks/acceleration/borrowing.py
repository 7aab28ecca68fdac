"""Running a prior in the caller's own process as a worker would, and leaving both the prior and torch as they were."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Literal, TypeVar

import psutil
import torch

from pipeline.networks.acceleration.optimise import optimise_for_inference
from pipeline.networks.prior import Prior

Precision = Literal["auto", "fp32", "bf16", "fp16"]
_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CPU_PIXELS, _GPU_PIXELS = 2**15, 2**18
"""The pixels that go through the network together. More would take memory, and gain little speed."""

Row = TypeVar("Row")
Done = TypeVar("Done")


@contextmanager
def worker_modes(device: torch.device) -> Iterator[None]:
    """Whatever modes the caller is in: solvers can take gradients, and operators compute in full fp32.

    Torch keeps the default type and TF32 for the whole process, so those are changed only if need be, and put back.
    """
    with ExitStack() as modes:
        if (default := torch.get_default_dtype()) != torch.float32:
            modes.callback(torch.set_default_dtype, default)
            torch.set_default_dtype(torch.float32)
        if device.type == "cuda" and torch.backends.cudnn.allow_tf32:
            modes.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
            torch.backends.cudnn.allow_tf32 = False
        if torch.is_autocast_enabled(device.type):
            modes.enter_context(torch.autocast(device.type, enabled=False))
        with torch.inference_mode(False), torch.no_grad():
            yield


def optimised_copy(prior: Prior, device: torch.device, precision: Precision) -> Prior:
    """It is made anew for each call, since nothing would tell that the caller has changed a weight meanwhile."""
    own = copy.deepcopy(prior).float().eval().requires_grad_(False)
    return optimise_for_inference(own, device, _TYPES.get(precision), psutil.virtual_memory().available)


def in_batches(
    work: Callable[[Sequence[Row]], Done], rows: Sequence[Row], pixels: int, device: torch.device
) -> Iterator[Done]:
    """Work through rows of so many pixels each, in order. When a GPU's memory runs out, batches are halved."""
    done, size = 0, max(1, (_CPU_PIXELS if device.type == "cpu" else _GPU_PIXELS) // pixels)
    while batch := rows[done : done + size]:
        try:
            result = work(batch)
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
            size = len(batch) // 2
        else:
            done += len(batch)
            yield result
