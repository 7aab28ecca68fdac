"""The U-Net of Dhariwal and Nichol, Diffusion Models Beat GANs (ADM). Attributes are named as in its checkpoints."""

import math
from typing import Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from pipeline.networks.architectures.base import Architecture, DataSpec, pad_for_groups
from pipeline.networks.architectures.ddpm_timesteps import ChainInputs

GROUPS = 32

AttentionOrder = Literal["legacy", "new"]


class ADMArchitecture(Architecture):
    kind: Literal["adm"] = "adm"
    time_features: int = Field(ge=2, multiple_of=2, description="How many sines and cosines describe the time.")
    widths: tuple[PositiveInt, ...] = Field(min_length=1, max_length=8, description="Channels, level by level.")
    blocks: int = Field(ge=1, le=16, description="Residual blocks in each level on the way down.")
    attention: tuple[int, ...] = Field(description="The levels that have self-attention; 0 is full size.")
    scale_shift: bool = Field(description="Whether the time scales and shifts a block's middle, or only shifts it.")
    resampling: Literal["block", "convolution"]
    learned_variance: bool
    head_width: PositiveInt = 64
    heads: PositiveInt | None = Field(None, description="The same number of heads everywhere, in place of head_width.")
    attention_order: AttentionOrder = "legacy"
    time_scale: float = Field(1.0, gt=0, description="What the index is multiplied by.")

    @model_validator(mode="after")
    def _heads_split_evenly(self) -> Self:
        for level, width in enumerate(self.widths):
            attends = level in self.attention or level == len(self.widths) - 1
            if attends and width % (self.heads or self.head_width):
                key, value = ("heads", self.heads) if self.heads else ("head_width", self.head_width)
                raise ValueError(f"{key} is {value}, which does not divide the attention's {width} channels")
        return self

    def build(self, data_spec: DataSpec) -> nn.Module:
        return ADM(self, data_spec)


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1)


class Attention(nn.Module):
    def __init__(self, architecture: ADMArchitecture, width: int) -> None:
        super().__init__()
        self.heads = architecture.heads or width // architecture.head_width
        self.heads_first = architecture.attention_order == "legacy"
        self.norm = nn.GroupNorm(GROUPS, width)
        self.qkv = nn.Conv1d(width, 3 * width, 1)
        self.proj_out = nn.Conv1d(width, width, 1)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        # As matrix products over tokens, so that each head is contiguous, which the fused kernels need.
        qkv = F.linear(self.norm(x).flatten(2).mT, self.qkv.weight[..., 0], self.qkv.bias)
        if self.heads_first:
            query, key, value = qkv.unflatten(2, (self.heads, 3, -1)).permute(3, 0, 2, 1, 4)
        else:
            query, key, value = qkv.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        tokens = F.linear(mixed, self.proj_out.weight[..., 0], self.proj_out.bias)
        return x + tokens.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)


class Block(nn.Module):
    def __init__(self, architecture: ADMArchitecture, inputs: int, width: int, resize: nn.Module | None = None) -> None:
        super().__init__()
        self.scale_shift = architecture.scale_shift
        self.resize = resize or nn.Identity()
        modulation = nn.Linear(4 * architecture.time_features, 2 * width if self.scale_shift else width)
        # The keys are positions in the checkpoints' sequences, whose other members have no weights.
        self.in_layers = nn.ModuleDict({"0": nn.GroupNorm(GROUPS, inputs), "2": _convolution(inputs, width)})
        self.emb_layers = nn.ModuleDict({"1": modulation})
        self.out_layers = nn.ModuleDict({"0": nn.GroupNorm(GROUPS, width), "3": _convolution(width, width)})
        self.skip_connection = nn.Identity() if inputs == width else nn.Conv2d(inputs, width, 1)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        hidden = self.in_layers["2"](self.resize(F.silu(self.in_layers["0"](x))))
        modulation = self.emb_layers["1"](embedding)[:, :, None, None]
        if self.scale_shift:
            scale, shift = modulation.chunk(2, dim=1)
            hidden = torch.addcmul(shift, self.out_layers["0"](hidden), 1 + scale)
        else:
            hidden = self.out_layers["0"](hidden + modulation)
        return self.skip_connection(self.resize(x)) + self.out_layers["3"](F.silu(hidden))


class Halve(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.op = _convolution(width, width, stride=2)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        return self.op(x)


class Double(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = _convolution(width, width)

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        return self.conv(F.interpolate(x, scale_factor=2))


class Stage(nn.ModuleList):
    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        for layer in self:
            x = layer(x, embedding)
        return x


class ADM(nn.Module):
    frequencies: Tensor

    def __init__(self, architecture: ADMArchitecture, data_spec: DataSpec) -> None:
        super().__init__()
        features, widths = architecture.time_features, architecture.widths
        in_blocks = architecture.resampling == "block"
        self.chain = ChainInputs(data_spec.sde)
        self.multiple = 2 ** (len(widths) - 1)
        self.group_width = min(widths[-2:]) // GROUPS
        frequencies = (-math.log(10_000) * torch.arange(features // 2) / (features // 2)).exp()
        self.register_buffer("frequencies", architecture.time_scale * frequencies, persistent=False)
        self.time_embed = nn.Sequential(
            nn.Linear(features, 4 * features), nn.SiLU(), nn.Linear(4 * features, 4 * features), nn.SiLU()
        )

        def stage(level: int, inputs: int) -> Stage:
            attention = [Attention(architecture, widths[level])] if level in architecture.attention else []
            return Stage([Block(architecture, inputs, widths[level]), *attention])

        self.input_blocks = nn.ModuleList([nn.Sequential(_convolution(data_spec.channels, widths[0]))])
        skips = [widths[0]]
        for level, width in enumerate(widths):
            for _ in range(architecture.blocks):
                self.input_blocks.append(stage(level, skips[-1]))
                skips.append(width)
            if level < len(widths) - 1:
                halve = Block(architecture, width, width, nn.AvgPool2d(2)) if in_blocks else Halve(width)
                self.input_blocks.append(Stage([halve]))
                skips.append(width)

        inputs = widths[-1]
        self.middle_block = Stage(
            [Block(architecture, inputs, inputs), Attention(architecture, inputs), Block(architecture, inputs, inputs)]
        )

        self.output_blocks = nn.ModuleList()
        for level, width in reversed(list(enumerate(widths))):
            for _ in range(architecture.blocks + 1):
                last = stage(level, inputs + skips.pop())
                self.output_blocks.append(last)
                inputs = width
            if level:
                last.append(
                    Block(architecture, width, width, nn.Upsample(scale_factor=2)) if in_blocks else Double(width)
                )

        outputs = data_spec.channels * (2 if architecture.learned_variance else 1)
        self.out = nn.Sequential(nn.GroupNorm(GROUPS, inputs), nn.SiLU(), _convolution(inputs, outputs))

    def forward(self, noisy: Tensor, sigma: Tensor, label: Tensor | None = None) -> Tensor:
        height, width = noisy.shape[2:]
        x, index = self.chain(noisy, sigma)
        angles = index[:, None] * self.frequencies
        embedding = self.time_embed(torch.cat([angles.cos(), angles.sin()], dim=1))
        stem, *down = self.input_blocks
        x = pad_for_groups(x, self.multiple, self.group_width)
        skips = [stem(x.contiguous(memory_format=torch.channels_last))]
        for stage in down:
            skips.append(stage(skips[-1], embedding))
        x = self.middle_block(skips[-1], embedding)
        for stage in self.output_blocks:
            x = stage(torch.cat([x, skips.pop()], dim=1), embedding)
        return self.out(x)[:, :, :height, :width]
