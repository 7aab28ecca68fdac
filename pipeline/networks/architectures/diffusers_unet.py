"""diffusers' own UNet2DModel, called like a denoiser."""

import inspect
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, JsonValue, field_validator
from torch import Tensor, nn

from pipeline.diffusion.denoiser import per_row, to_unit_range
from pipeline.diffusion.sde import DDPM, EDM, VE
from pipeline.networks.architectures.base import Architecture, DataSpec, pad_for_groups
from pipeline.networks.architectures.ddpm_timesteps import ChainInputs
from pipeline.networks.extras import import_extra

MAX_LAYERS = 32
MAX_LEVELS = 10
# Fourier features take the logarithm of the time and divide by it, and a learned table needs whole steps.
TIME_EMBEDDINGS = {DDPM: ("positional", "learned"), VE: ("positional", "fourier"), EDM: ("positional",)}


def arguments_for(cls: type, config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that a diffusers class takes. Its `from_config` ignores the others too, but logs them."""
    accepted = inspect.signature(cls).parameters
    return {key: value for key, value in config.items() if key in accepted}


class DiffusersArchitecture(Architecture):
    kind: Literal["diffusers"] = "diffusers"
    config: dict[str, JsonValue] = Field(description="The arguments of UNet2DModel.")
    learned_variance: bool = Field(False, description="Whether a second half of the output is the variance's mix.")
    negated: bool = Field(False, description="Whether the output has the opposite sign of the card's prediction.")

    @field_validator("config")
    @classmethod
    def _unconditional(cls, config: dict[str, Any]) -> dict[str, Any]:
        for key in ("class_embed_type", "num_class_embeds"):
            if config.get(key) is not None:
                raise ValueError(f"{key} is {config[key]!r}, so the model is conditional. Use an unconditional one")
        if config.get("layers_per_block", 1) not in range(1, MAX_LAYERS + 1):
            raise ValueError(f"layers_per_block is {config['layers_per_block']!r}, but must be 1 to {MAX_LAYERS}")
        # Images are padded to a multiple of the stride, which doubles with each level.
        for key in ("block_out_channels", "down_block_types", "up_block_types"):
            if isinstance(levels := config.get(key), list | str | dict) and len(levels) > MAX_LEVELS:
                raise ValueError(f"{key} has {len(levels):,} levels, and the limit is {MAX_LEVELS}")
        return config

    def build(self, data_spec: DataSpec) -> nn.Module:
        return DiffusersUNet(self, data_spec)


class DiffusersUNet(nn.Module):
    def __init__(self, architecture: DiffusersArchitecture, data_spec: DataSpec) -> None:
        super().__init__()
        self.unet = import_extra("diffusers").UNet2DModel(**architecture.config)
        self.data_spec = data_spec
        self.sign = -1 if architecture.negated else 1
        self.outputs = data_spec.channels * (2 if architecture.learned_variance else 1)
        self.multiple = 2 ** (len(self.unet.down_blocks) - 1)
        coarsest = nn.ModuleList([self.unet.down_blocks[-1], self.unet.mid_block, self.unet.up_blocks[0]])
        norms = [layer for layer in coarsest.modules() if isinstance(layer, nn.GroupNorm)]
        self.group_width = min(norm.num_channels // norm.num_groups for norm in norms)
        self.time_embedding = self.unet.config.time_embedding_type
        if self.time_embedding not in TIME_EMBEDDINGS.get(type(data_spec.sde), ()):
            process = type(data_spec.sde).__name__
            raise ValueError(f'time_embedding_type "{self.time_embedding}" does not suit a {process} process')
        if isinstance(data_spec.sde, DDPM):
            self.chain = ChainInputs(data_spec.sde)
            if self.time_embedding == "learned" and self.unet.config.num_train_timesteps < data_spec.sde.timesteps:
                raise ValueError("its num_train_timesteps is less than the scheduler's")

    def forward(self, noisy: Tensor, sigma: Tensor, label: Tensor | None = None) -> Tensor:
        match self.data_spec.sde:
            case VE():
                # These models live on [0, 1], where levels are half as large, and return the score itself.
                return self._run(to_unit_range(noisy), sigma / 2) * per_row(sigma / 2)
            case EDM():
                x = noisy / per_row(sigma**2 + self.data_spec.data_std**2).sqrt()
                return self.sign * self._run(x, sigma.log() / 4)
            case _:
                x, index = self.chain(noisy, sigma)
                return self._run(x, index.round().long() if self.time_embedding == "learned" else index)

    def _run(self, x: Tensor, time: Tensor) -> Tensor:
        height, width = x.shape[2:]
        (output,) = self.unet(pad_for_groups(x, self.multiple, self.group_width), time, return_dict=False)
        return output[:, : self.outputs, :height, :width]
