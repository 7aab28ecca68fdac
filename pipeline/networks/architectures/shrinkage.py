"""A network for photographs of any size. It shrinks the DCT coefficients of small overlapping blocks.

That much is a classic denoiser, and it is where training starts. A U-Net then learns, from each block's surroundings,
how much of each coefficient to keep and what to add. It counts them in units of the noise, so what it learns at one
level serves the others.
"""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from pipeline.diffusion.denoiser import per_row
from pipeline.diffusion.prediction import c_skip_c_out
from pipeline.networks.architectures.base import Architecture, DataSpec
from pipeline.networks.architectures.unet import Conditioned, Level, UNetArchitecture, Widths, only_shapes, zeroed

_EMBEDDING = 64
_LARGEST_INPUT = 6.0
_THRESHOLD, _SLOPE, _GAIN = 2.5, 1.3, 4.0
"""At first, the fraction sigmoid(threshold - slope ln(1 + c²)) of a coefficient c counts as noise."""
FADING = 3.0
"""Above this level, which training seldom visits, little but the blocks' means is kept. Any error grows with σ."""
MAX_EMBEDDED_SIGMA = 6.0
"""The U-Net has no normalisation, so at a level that it has never seen its output could be of any size."""


class ShrinkageArchitecture(Architecture):
    kind: Literal["shrinkage"] = "shrinkage"
    stride: int = Field(ge=1, le=8, description="Pixels from one block to the next. A block is twice as wide.")
    widths: Widths
    blocks: int = Field(ge=1, le=16, description="Residual blocks in each level, on the way down and on the way up.")

    def build(self, data_spec: DataSpec) -> nn.Module:
        return Shrinkage(self, data_spec)

    def is_local(self) -> bool:
        return True


def cosines(length: int) -> Tensor:
    """The rows are the orthonormal DCT-II's basis."""
    k = torch.arange(length)
    return F.normalize(torch.cos(math.pi * k[:, None] * (k + 0.5) / length), dim=1)


def mirrored(length: int, before: int, after: int, device: torch.device) -> Tensor:
    """Indices that extend an axis by reflection, however short it is."""
    period = max(1, 2 * length - 2)
    index = torch.arange(-before, length + after, device=device) % period
    return index.minimum(period - index)


def sizes(coefficients: Tensor) -> tuple[Tensor, Tensor]:
    """Two bounded views of coefficients that are counted in units of the noise: one with their signs, one without."""
    return (
        coefficients * torch.rsqrt(1 + (coefficients / _LARGEST_INPUT).square()),
        torch.log1p(coefficients.square()),
    )


def kept_share(size: Tensor, gate: Tensor) -> Tensor:
    return torch.sigmoid(_SLOPE * size - _GAIN * gate - _THRESHOLD)


class Shrinkage(Conditioned):
    analysis: Tensor
    synthesis: Tensor
    is_mean: Tensor

    def __init__(self, architecture: ShrinkageArchitecture, data_spec: DataSpec) -> None:
        super().__init__(_EMBEDDING, data_spec.classes)
        self.data_spec, self.stride = data_spec, architecture.stride
        self.multiple = 2 ** (len(architecture.widths) - 1)
        side, channels, width = 2 * self.stride, data_spec.channels, architecture.widths[0]
        count = channels * side**2
        if not only_shapes():
            self._add_transforms(channels, side)
        self.stem = nn.Conv2d(2 * count, width, 1)
        inner = UNetArchitecture(widths=architecture.widths, blocks=architecture.blocks, group_norm=False)
        self.levels = Level(inner, 0, _EMBEDDING)
        self.head = zeroed(nn.Conv2d(width, 2 * count, 1))

    def _add_transforms(self, channels: int, side: int) -> None:
        basis = torch.einsum("ac,uy,vx->auvcyx", cosines(channels), cosines(side), cosines(side)).flatten(0, 2)
        # The windows of the blocks that share a pixel add up to 1.
        window = torch.sin(math.pi * (torch.arange(side) + 0.5) / side) ** 2
        self.register_buffer("analysis", basis, persistent=False)
        self.register_buffer("synthesis", basis * window[:, None] * window, persistent=False)
        self.register_buffer("is_mean", (torch.arange(len(basis)) % side**2 == 0)[:, None, None], persistent=False)

    def forward(self, noisy: Tensor, sigma: Tensor, label: Tensor | None = None) -> Tensor:
        level, stride, (height, width) = per_row(sigma), self.stride, noisy.shape[2:]
        down, across = (
            mirrored(side, stride, stride + -(side + stride) % (stride * self.multiple), noisy.device)
            for side in (height, width)
        )
        padded = noisy.index_select(2, down).index_select(3, across).contiguous(memory_format=torch.channels_last)
        with torch.autocast(noisy.device.type, enabled=False):
            coefficients = F.conv2d(padded / level, self.analysis, stride=stride)
        # A block's mean is far above the noise, so it has its own scale, and is shrunk as a Gaussian's would be.
        noise_share = level**2 / (level**2 + len(self.analysis) * self.data_spec.data_std**2)
        scaled = coefficients * torch.where(self.is_mean, noise_share.sqrt(), 1)
        squashed, size = sizes(scaled)
        seen = torch.cat([squashed, size], dim=1)
        embedding = self.embed(sigma.clamp_max(MAX_EMBEDDED_SIGMA), label)
        gate, added = self.head(self.levels(self.stem(seen), embedding)).to(size).chunk(2, dim=1)
        fade, kept = 1 / (1 + (level / FADING) ** 2), kept_share(size, gate)
        share = torch.where(self.is_mean, noise_share, 1 - fade * kept)
        with torch.autocast(noisy.device.type, enabled=False):
            eps = F.conv_transpose2d((fade * added).addcmul(share, coefficients), self.synthesis, stride=stride)
        skip, out = c_skip_c_out(self.data_spec.prediction, level, self.data_spec.data_std)
        return (1 - skip) / out * noisy - level / out * eps[:, :, stride : stride + height, stride : stride + width]
