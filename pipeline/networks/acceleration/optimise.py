"""A frozen prior, made as quick as its device allows."""

import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from pipeline.networks.acceleration import winograd
from pipeline.networks.acceleration.compilation import COMPILE_AFTER_SECONDS, CompiledWhenBusy
from pipeline.networks.acceleration.group_norm import FrozenGroupNorm
from pipeline.networks.prior import Prior

LEAST_BF16_PARAMETERS = 300_000
"""On a CPU, a smaller network loses as much in casts as it gains."""
MOST_MEMORY_FOR_SPEED = 0.25
"""The fraction of the free memory that transformed kernels may take."""


def set_up_cuda() -> None:
    torch.backends.cudnn.benchmark = True
    # TF32 keeps ten bits, and convolutions use it unasked: operators and fp32 networks need all 23.
    torch.backends.cudnn.allow_tf32 = False


def quickest_type(parameters: int, device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return quickest_cuda_type()
    # Without these instructions bf16 is emulated, and slower than fp32.
    native = torch.cpu.get_capabilities().get("avx512_bf16")
    return torch.bfloat16 if native and parameters >= LEAST_BF16_PARAMETERS else torch.float32


def quickest_cuda_type() -> torch.dtype:
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def activation_bytes(network: nn.Module, x: Tensor) -> int:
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


def optimise_for_training(network: nn.Module, device: torch.device, precision: torch.dtype) -> None:
    """In place, for a network that is not compiled. Its weights keep their names and values."""
    if (device.type, precision) == ("cpu", torch.float32):
        for layer in filter(winograd.suits, network.modules()):
            layer.__class__ = winograd.TrainedWinogradConv2d


def optimise_for_inference(
    prior: Prior,
    device: torch.device,
    precision: torch.dtype | None = None,
    free_bytes: float = math.inf,
    notify: Callable[[str], None] = warnings.warn,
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
        prior.network = CompiledWhenBusy(prior.network, COMPILE_AFTER_SECONDS, notify)
    return prior
