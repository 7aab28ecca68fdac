"""A frozen prior, made as quick as its device allows."""

import math
from collections import defaultdict
from collections.abc import Callable
from time import monotonic

import torch
from torch import Tensor, nn

from pipeline.networks import winograd
from pipeline.networks.group_norm import FrozenGroupNorm
from pipeline.networks.prior import Prior

LEAST_BF16_PARAMETERS = 300_000
"""On a CPU, a smaller network loses as much in casts as it gains."""
COMPILE_AFTER_SECONDS = 120.0
"""A guess at what compiling costs. A job that waits that long first never spends most of its time compiling."""
MOST_COMPILED_SHAPES = 4
MOST_MEMORY_FOR_SPEED = 0.25
"""The share of the free memory that transformed kernels may take."""


def quickest_type(parameters: int, device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return quickest_cuda_type()
    # Without these instructions bf16 is emulated, and slower than fp32.
    native = torch.cpu.get_capabilities().get("avx512_bf16")
    return torch.bfloat16 if native and parameters >= LEAST_BF16_PARAMETERS else torch.float32


def quickest_cuda_type() -> torch.dtype:
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def kept_bytes(network: nn.Module, x: Tensor) -> int:
    """What a pass keeps for its gradient, weights aside."""
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.shape not in shapes:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    # By shape, since autocast keeps converted copies, and a linear layer its transpose.
    shapes = {shape for each in network.parameters() for shape in (each.shape, each.shape[::-1])}
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        network(x, x.new_ones(len(x)))
    return max(1, sum(kept.values()))


def tune(
    prior: Prior, device: torch.device, precision: torch.dtype | None = None, free_bytes: float = math.inf
) -> Prior:
    """In place, and only for running it: its weights may be rounded, so it must not be saved afterwards."""
    prior.place(device, precision or quickest_type(prior.parameter_count(), device))
    for layer in prior.network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            # Autocast would convert frozen weights anew in every pass.
            layer.to(prior.precision)
        elif type(layer) is nn.GroupNorm and layer.affine and (device.type, prior.precision) == ("cpu", torch.bfloat16):
            layer.__class__ = FrozenGroupNorm
    if (device.type, prior.precision) == ("cpu", torch.float32):
        wide = list(filter(winograd.suits, prior.network.modules()))
        if 4 * sum(layer.weight.nbytes for layer in wide) <= MOST_MEMORY_FOR_SPEED * free_bytes:
            for layer in wide:
                winograd.WinogradConv2d.take_over(layer)
    if device.type == "cuda":
        prior.network = CompiledWhenBusy(prior.network, COMPILE_AFTER_SECONDS)
    return prior


class CompiledWhenBusy(nn.Module):
    """Compiles a network, with CUDA graphs, for each shape of input that has kept it busy for some seconds."""

    def __init__(self, network: nn.Module, seconds: float) -> None:
        super().__init__()
        self.network, self._seconds = network, seconds
        self._compiled: Callable[..., Tensor] = torch.compile(network.forward, mode="reduce-overhead", dynamic=False)
        self._spent: dict[object, float] = defaultdict(float)
        self._chosen: set[object] = set()
        self._last: tuple[object, float] = (None, 0.0)

    def forward(self, noisy: Tensor, sigma: Tensor, label: Tensor | None = None) -> Tensor:
        # A GPU runs behind the host, so a pass is timed from its call to the next one.
        (before, then), now = self._last, monotonic()
        self._spent[before] += now - then
        self._last = noisy.shape, now
        if self._spent[noisy.shape] >= self._seconds and len(self._chosen) < MOST_COMPILED_SHAPES:
            self._chosen.add(noisy.shape)
        if noisy.shape not in self._chosen:
            return self.network(noisy, sigma, label)
        # A missing compiler then costs speed, and no row. A graph's output is overwritten by its next run.
        with torch._dynamo.config.patch(suppress_errors=True):
            return self._compiled(noisy, sigma, label).clone()
