"""Setting up torch inside a worker."""

import ctypes
import math
import platform

import psutil
import ray
import torch

from pipeline.errors import Refused
from pipeline.networks.acceleration.optimise import set_up_cuda
from pipeline.runtime.cluster.resources import Plan

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def set_up_torch(plan: Plan, index: int = 0) -> torch.device:
    """The device of this worker, once it has shown that it computes. `index` counts the GPUs that the worker sees."""
    torch.set_num_threads(plan.threads)
    if not plan.gpu:
        return torch.device("cpu")
    try:
        return claim_gpu(index)
    except (AssertionError, RuntimeError) as error:  # The first is how torch says that it was built without CUDA.
        raise Refused(
            f"Ray counts a GPU on the node {ray.util.get_node_ip_address()}, but torch {torch.__version__} cannot use "
            f"CUDA there: {str(error).strip().rstrip('.')}. "
            "Run `scorepipe doctor` to find the remedy, or set device=cpu."
        ) from error


def claim_gpu(index: int) -> torch.device:
    """Raises torch's own error if the GPU does not work."""
    torch.cuda.init()
    torch.cuda.set_device(device := torch.device("cuda", index))
    # A GPU that is too old for this build of torch fails only when a kernel runs.
    torch.ones(1, device=device).add(1).item()
    set_up_cuda()
    return device


def reuse_freed_memory() -> None:
    """glibc hands a pass's activations back to the kernel, and the next pass then faults in every page again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**30)
        # Threads other than the first, such as Ray Train's, have heaps of 64 MB, which only a pad of that size keeps.
        ctypes.CDLL(None).mallopt(_M_TOP_PAD, 2**26)


def free_bytes(device: torch.device, plan: Plan) -> int:
    """One worker's share."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    neighbours = min(plan.workers, max(1, (psutil.cpu_count() or 1) // plan.threads))
    # Ray knows a container's limit, and psutil what other programs have taken.
    nodes = ray.nodes() if ray.is_initialized() else []
    here = [node["Resources"] for node in nodes if node["NodeID"] == ray.get_runtime_context().get_node_id()]
    return int(min([psutil.virtual_memory().available, *(has.get("memory", math.inf) for has in here)]) // neighbours)
