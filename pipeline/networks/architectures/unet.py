"""Our U-Net. It takes images of any size."""

import math
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import AfterValidator, Field, PositiveInt
from torch import Tensor, nn

from pipeline.diffusion.denoiser import per_row
from pipeline.networks.architectures.base import Architecture, DataSpec, pad_to_multiple

HEAD_WIDTH = 64


def _split_evenly(widths: tuple[int, ...]) -> tuple[int, ...]:
    if any(width % 8 for width in widths):
        raise ValueError(f"widths must be multiples of 8, not {list(widths)}")
    return widths


Widths = Annotated[
    tuple[PositiveInt, ...],
    Field(min_length=1, max_length=8, description="Channels, level by level."),
    AfterValidator(_split_evenly),
]


class UNetArchitecture(Architecture):
    kind: Literal["unet"] = "unet"
    widths: Widths
    blocks: int = Field(ge=1, le=16, description="Residual blocks in each level, on the way down and on the way up.")
    attention: tuple[int, ...] = Field((), description="The levels that have self-attention; 0 is full size.")
    group_norm: bool = Field(True, description="Without this and attention, a pixel depends on its surroundings only.")

    def build(self, data_spec: DataSpec) -> nn.Module:
        return UNet(self, data_spec)

    def is_local(self) -> bool:
        return not (self.group_norm or self.attention)


def zeroed(layer: nn.Conv2d | nn.Linear) -> nn.Module:
    """A branch that ends in this layer starts as no change."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def _norm(width: int, enabled: bool) -> nn.Module:
    return nn.GroupNorm(math.gcd(32, width // 4), width) if enabled else nn.Identity()


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // HEAD_WIDTH if width % HEAD_WIDTH == 0 else 1
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = zeroed(nn.Linear(width, width))

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x.flatten(2).mT)
        query, key, value = self.qkv(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        return x + self.out(mixed).unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)


class Block(nn.Module):
    """A residual block whose middle is scaled and shifted by the noise level and the class."""

    def __init__(self, width: int, embedding: int, group_norm: bool, attention: bool) -> None:
        super().__init__()
        self.first = nn.Sequential(_norm(width, group_norm), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1))
        self.norm = _norm(width, group_norm)
        self.modulation = nn.Linear(embedding, 2 * width)
        self.dropout = nn.Dropout(0)
        self.second = zeroed(nn.Conv2d(width, width, 3, padding=1))
        self.attention = Attention(width) if attention else nn.Identity()

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.modulation(embedding)[:, :, None, None].chunk(2, dim=1)
        hidden = torch.addcmul(shift, self.norm(self.first(x)), 1 + scale)
        return self.attention(x + self.second(self.dropout(F.silu(hidden))))


class Level(nn.Module):
    """One resolution, with all the coarser ones inside it."""

    def __init__(self, architecture: UNetArchitecture, depth: int, embedding: int) -> None:
        super().__init__()
        width, *coarser = architecture.widths[depth:]
        options = (width, embedding, architecture.group_norm, depth in architecture.attention)
        self.before = nn.ModuleList(Block(*options) for _ in range(architecture.blocks))
        self.after = nn.ModuleList(Block(*options) for _ in range(architecture.blocks))
        self.inner = Level(architecture, depth + 1, embedding) if coarser else None
        if coarser:
            self.down = nn.Conv2d(width, coarser[0], 2, stride=2)
            self.up = nn.ConvTranspose2d(coarser[0], width, 2, stride=2)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        for block in self.before:
            x = block(x, embedding)
        if self.inner is not None:
            x = x + self.up(self.inner(self.down(x), embedding))
        for block in self.after:
            x = block(x, embedding)
        return x


def only_shapes() -> bool:
    """Whether a network is being built on the meta device. Computing constants there would import torch's compiler."""
    return torch.get_default_device().type == "meta"


class Conditioned(nn.Module):
    """A network that is told the noise level and the class."""

    frequencies: Tensor

    def __init__(self, embedding: int, classes: int) -> None:
        super().__init__()
        if not only_shapes():
            self.register_buffer("frequencies", torch.logspace(-1, 4, 16, base=2), persistent=False)
        self.level_embedding = nn.Sequential(nn.Linear(32, embedding), nn.SiLU(), nn.Linear(embedding, embedding))
        # The extra class means "any", which classifier-free guidance and restoration use.
        self.class_embedding = nn.Embedding(classes + 1, embedding) if classes else None

    def embed(self, sigma: Tensor, label: Tensor | None) -> Tensor:
        angles = sigma.log()[:, None] / 4 * self.frequencies
        embedding = self.level_embedding(torch.cat([angles.sin(), angles.cos()], dim=1))
        if self.class_embedding is not None:
            classes = self.class_embedding
            embedding = embedding + (classes.weight[-1] if label is None else classes(label))
        return F.silu(embedding)


class UNet(Conditioned):
    def __init__(self, architecture: UNetArchitecture, data_spec: DataSpec) -> None:
        width = architecture.widths[0]
        super().__init__(4 * width, data_spec.classes)
        self.data_std = data_spec.data_std
        self.multiple = 2 ** (len(architecture.widths) - 1)
        self.stem = nn.Conv2d(data_spec.channels, width, 3, padding=1)
        self.levels = Level(architecture, 0, 4 * width)
        self.head = zeroed(nn.Conv2d(width, data_spec.channels, 3, padding=1))

    def forward(self, noisy: Tensor, sigma: Tensor, label: Tensor | None = None) -> Tensor:
        height, width = noisy.shape[2:]
        x = noisy / per_row(sigma**2 + self.data_std**2).sqrt()
        x = pad_to_multiple(x, self.multiple).contiguous(memory_format=torch.channels_last)
        return self.head(self.levels(self.stem(x), self.embed(sigma, label)))[:, :, :height, :width]
