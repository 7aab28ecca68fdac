"""Keeping the DDP ranks' weights and precision equal, even on unlike hardware."""

import torch
import torch.distributed as dist
from torch import Tensor, nn


def common_precision(own: torch.dtype, device: torch.device) -> torch.dtype:
    """One that every worker computes in. Only fp16 scales its loss, so its gradients cannot be averaged with others."""
    chosen: list[torch.dtype | None] = [None] * dist.get_world_size()
    dist.all_gather_object(chosen, own)
    if len(set(chosen)) == 1:
        return own
    return torch.float16 if device.type == "cuda" else torch.float32


@torch.no_grad()
def adopt_first_ranks_weights(network: nn.Module) -> Tensor:
    """Gives the largest change that this made to any weight of this worker.

    All ranks have the same gradients, but unlike kernels round Muon's matrix products differently.
    """
    weights: list[Tensor] = list(network.parameters())
    own = torch.cat([each.reshape(-1) for each in weights])
    first = own.clone()
    dist.broadcast(first, src=0)
    parts = first.split([each.numel() for each in weights])
    torch._foreach_copy_(weights, [part.view(each.shape) for part, each in zip(parts, weights, strict=True)])
    return own.sub_(first).abs_().max()
