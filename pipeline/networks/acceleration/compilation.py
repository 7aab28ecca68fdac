"""`torch.compile` for networks. Where it fails, the network runs uncompiled, and the user is told why."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from time import monotonic
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch import config as functorch_config

from pipeline.diffusion.noise_profile import NoiseProfile

COMPILE_AFTER_SECONDS = 120.0
"""A guess at what compiling costs. A job that waits that long first never spends most of its time compiling."""
MOST_COMPILED_SHAPES = 4
MOST_GRAPHS = 32
"""Each shape needs a graph with and without a gradient, and with and without a label. Torch's own limit is 8."""


def _dense(values: Tensor) -> Tensor:
    return values.clone(memory_format=torch.contiguous_format)


class Compiled(nn.Module):
    """A network that is compiled for each shape of input. `notify` gets a sentence if that fails."""

    def __init__(self, network: nn.Module, notify: Callable[[str], None] = warnings.warn, **options: Any) -> None:
        super().__init__()
        self.network, self._notify, self._options = network, notify, options
        self._compiled: Callable[..., Tensor] | None = None
        self.failed = False

    def forward(self, noisy: Tensor, sigma: Tensor, label: Tensor | None = None, *told: NoiseProfile) -> Tensor:
        if not self.failed:
            # Torch compiles again for other strides, which tiles cut from images of other widths would have.
            dense, levels = _dense(noisy), _dense(sigma)
            self._compiled = self._compiled or torch.compile(self.network.forward, dynamic=False, **self._options)
            try:
                with torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS, fail_on_recompile_limit_hit=True):
                    return self._compiled(dense, levels, label, *(each.each(_dense) for each in told))
            except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
                self.failed = True
                self._notify(
                    "The network cannot be compiled, so it runs uncompiled, which is slower. On a GPU, compiling "
                    f"needs a C compiler, which `scorepipe doctor` checks. Torch says: {str(error).strip()}"
                )
        return self.network(noisy, sigma, label, *told)


class CompiledWhenBusy(Compiled):
    """Compiles a network, with CUDA graphs, for each shape of input that has kept it busy for some seconds."""

    def __init__(self, network: nn.Module, seconds: float, notify: Callable[[str], None] = warnings.warn) -> None:
        super().__init__(network, notify, mode="reduce-overhead")
        self._seconds = seconds
        self._spent: dict[object, float] = defaultdict(float)
        self._chosen: set[object] = set()
        self._last: tuple[object, float] = (None, 0.0)

    def forward(self, noisy: Tensor, sigma: Tensor, label: Tensor | None = None, *told: NoiseProfile) -> Tensor:
        # A GPU runs behind the host, so a pass is timed from its call to the next one.
        (before, then), now = self._last, monotonic()
        self._spent[before] += now - then
        self._last = noisy.shape, now
        if self._spent[noisy.shape] >= self._seconds and len(self._chosen) < MOST_COMPILED_SHAPES:
            self._chosen.add(noisy.shape)
        if noisy.shape not in self._chosen:
            return self.network(noisy, sigma, label, *told)
        # The likelihood goes back through one pass several times, which a graph that reuses its buffers forbids.
        with functorch_config.patch(donated_buffer=False):
            # A graph's output is overwritten by its next run.
            return super().forward(noisy, sigma, label, *told).clone()
