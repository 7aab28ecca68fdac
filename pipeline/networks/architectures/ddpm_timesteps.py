"""The inputs of a foreign network that was trained on DDPM's discrete chain."""

from torch import Tensor, nn

from pipeline.diffusion.denoiser import per_row
from pipeline.diffusion.sde import DDPM, Process, fractional_step

MAX_TIMESTEPS = 100_000
# Nichol and Dhariwal's cap, in Improved DDPM, on a last step that would leave no signal.
MAX_BETA = 0.999


class ChainInputs(nn.Module):
    integrals: Tensor

    def __init__(self, sde: Process) -> None:
        super().__init__()
        if not isinstance(sde, DDPM):
            raise ValueError("it needs a process of the kind ddpm")
        self.register_buffer("integrals", sde.integrals.clone(), persistent=False)

    def forward(self, noisy: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
        """x_t and its fractional index. Such networks count from 0, and have seen no index outside 0 … T - 1."""
        step = fractional_step(self.integrals, sigma).clamp(1, len(self.integrals) - 1)
        return noisy / per_row(1 + sigma**2).sqrt(), (step - 1).to(sigma.dtype)
