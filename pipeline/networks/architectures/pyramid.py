"""A network for photographs of any size, which can be told the noise's profile.

Like `shrinkage.py`, it decides how much of each coefficient of small overlapping DCT blocks is noise. Each level of its
U-Net also sees the DCT of the finer level's block means, so that coarse grain shows. Every coefficient is counted in
units of its own expected error, which follows from σ and the profile. What the network learns from one kind of noise
therefore serves the others.
"""

import math
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from pipeline.diffusion.denoiser import per_row
from pipeline.diffusion.noise_profile import BINS, HOLE_STD, NoiseProfile
from pipeline.diffusion.prediction import c_skip_c_out
from pipeline.networks.architectures.base import Architecture, DataSpec
from pipeline.networks.architectures.shrinkage import FADING, MAX_EMBEDDED_SIGMA, cosines, kept_share, mirrored, sizes
from pipeline.networks.architectures.unet import Block, Conditioned, Widths, only_shapes, zeroed

_EMBEDDING = 96
_SIDE = 4
_CONTRAST = 0.3
"""A typical coefficient at an edge. Filling holes needs the image in fixed units too, however faint the noise is."""
_LEAST_VARIANCE = 1e-4
"""Over σ². It keeps the units finite where the spectrum is zero, as a grey image's is in the colour components."""


class PyramidArchitecture(Architecture):
    kind: Literal["pyramid"] = "pyramid"
    widths: Widths
    blocks: int = Field(
        ge=1, le=16, description="Residual blocks in each level, on the way down and on the way up. The finest has one."
    )

    def build(self, data_spec: DataSpec) -> nn.Module:
        return Pyramid(self, data_spec)

    def is_local(self) -> bool:
        return True

    def takes_profile(self) -> bool:
        return True


class _Scale(NamedTuple):
    coefficients: Tensor
    """Over `std`."""
    std: Tensor
    """The expected error of each coefficient."""
    sizes: Tensor
    features: Tensor


def _responses(depths: int) -> Tensor:
    """(depths, 4, BINS): the share of each frequency's power that reaches a block's coefficient, along one axis."""
    frequencies = math.pi * (torch.arange(BINS) + 0.5) / BINS
    passed, responses = torch.ones(BINS), []
    for depth in range(depths):
        angles = torch.arange(_SIDE)[:, None] * frequencies * 2**depth
        power = (cosines(_SIDE) @ angles.cos()).square() + (cosines(_SIDE) @ angles.sin()).square()
        responses.append(power * passed / BINS)
        passed = passed * power[0] / _SIDE
    return torch.stack(responses)


class Pyramid(Conditioned):
    analysis: Tensor
    coarse_analysis: Tensor
    synthesis: Tensor
    responses: Tensor
    is_mean: Tensor

    def __init__(self, architecture: PyramidArchitecture, data_spec: DataSpec) -> None:
        super().__init__(_EMBEDDING, data_spec.classes)
        self.data_spec, widths, channels = data_spec, architecture.widths, data_spec.channels
        count = channels * _SIDE**2
        if not only_shapes():
            self._add_transforms(channels, len(widths))

        def blocks(depth: int) -> nn.ModuleList:
            count = architecture.blocks if depth else 1
            return nn.ModuleList(Block(widths[depth], _EMBEDDING, False, False) for _ in range(count))

        self.spectrum_embedding = nn.Linear(2 * len(widths) * count, _EMBEDDING, bias=False)
        self.stems = nn.ModuleList(nn.Conv2d(3 * count, width, 1) for width in widths)
        self.map_stem = nn.Conv2d(2 + channels, widths[0], _SIDE, stride=2, bias=False)
        self.before, self.after = (nn.ModuleList(map(blocks, range(len(widths)))) for _ in range(2))
        self.downs = nn.ModuleList(nn.Conv2d(fine, coarse, 2, stride=2) for fine, coarse in pairwise(widths))
        self.ups = nn.ModuleList(nn.Conv2d(coarse, 4 * fine, 1) for fine, coarse in pairwise(widths))
        self.gate, self.added = (zeroed(nn.Conv2d(widths[0], count, 1)) for _ in range(2))

    def _add_transforms(self, channels: int, depths: int) -> None:
        block, count = cosines(_SIDE), channels * _SIDE**2
        for name, colours in (("analysis", cosines(channels)), ("coarse_analysis", torch.eye(channels))):
            basis = torch.einsum("ac,uy,vx->auvcyx", colours, block, block).flatten(0, 2)
            self.register_buffer(name, basis, persistent=False)
        # The windows of the blocks that share a pixel add up to 1.
        window = torch.sin(math.pi * (torch.arange(_SIDE) + 0.5) / _SIDE) ** 2
        self.register_buffer("synthesis", self.analysis * window[:, None] * window, persistent=False)
        self.register_buffer("responses", _responses(depths), persistent=False)
        self.register_buffer("is_mean", (torch.arange(count) % _SIDE**2 == 0)[:, None, None], persistent=False)

    def forward(
        self, noisy: Tensor, sigma: Tensor, label: Tensor | None = None, profile: NoiseProfile | None = None
    ) -> Tensor:
        (height, width), multiple = noisy.shape[2:], 2 ** len(self.stems)
        down, across = (mirrored(side, 2, 2 + -(side + 2) % multiple, noisy.device) for side in (height, width))

        def padded(planes: Tensor) -> Tensor:
            planes = planes.index_select(2, down).index_select(3, across)
            return planes.to(noisy.dtype).contiguous(memory_format=torch.channels_last)

        profile = (profile or NoiseProfile()).by_place(padded)
        with torch.autocast(noisy.device.type, enabled=False):
            noise, lost, white = self._variances(sigma, profile)
            scales = self._scales(padded(noisy), noise, lost, profile)
        finest = scales[0]
        top = self._unet(scales, self._maps(profile), self._embedding(noise, lost, white, label))
        fade, kept = 1 / (1 + (finest.std / FADING) ** 2), kept_share(finest.sizes, self.gate(top).to(noisy))
        share = torch.where(self.is_mean, self._noise_share(finest.std), 1 - fade * kept)
        error = (fade * self.added(top).to(noisy)).addcmul(share, finest.coefficients)
        with torch.autocast(noisy.device.type, enabled=False):
            error = F.conv_transpose2d(error * finest.std, self.synthesis, stride=2)
        skip, out = c_skip_c_out(self.data_spec.prediction, per_row(sigma), self.data_spec.data_std)
        return (1 - skip) / out * noisy - error[:, :, 2 : 2 + height, 2 : 2 + width] / out

    def _variances(self, sigma: Tensor, profile: NoiseProfile) -> tuple[Tensor, Tensor, Tensor]:
        """(B, depths, coefficients): the power of the noise, of the lost detail, and of white noise with σ = 1."""

        def of(spectrum: Tensor) -> Tensor:
            rows = self.responses[:, None]
            return (rows @ spectrum[:, None] @ rows.mT).flatten(2)

        white = of(sigma.new_ones(1, self.data_spec.channels, BINS, BINS))
        noise = white if profile.spectrum is None else of(profile.spectrum).maximum(_LEAST_VARIANCE * white)
        noise = sigma[:, None, None] ** 2 * noise
        return noise, torch.zeros_like(noise) if profile.lost is None else of(profile.lost), white

    def _scales(self, planes: Tensor, noise: Tensor, lost: Tensor, profile: NoiseProfile) -> list[_Scale]:
        level, holes = None if profile.level is None else profile.level.square(), profile.holes
        scales = []
        for depth in range(len(self.stems)):
            if depth:
                level, holes = (each if each is None else _with_edge(each) for each in (level, holes))
                planes = _with_edge(planes)
            level, holes = (each if each is None else F.avg_pool2d(each, _SIDE, 2) for each in (level, holes))
            variance = noise[:, depth, :, None, None] * (1 if level is None else level) + lost[:, depth, :, None, None]
            std = (variance if holes is None else variance + holes * (HOLE_STD**2 / 4**depth)).sqrt()
            coefficients = F.conv2d(planes, self.coarse_analysis if depth else self.analysis, stride=2)
            planes = coefficients[:, :: _SIDE**2] / _SIDE
            coefficients = coefficients / std
            # A block's mean is far above the noise, so it has its own scale, and is shrunk as a Gaussian's would be.
            squashed, size = sizes(coefficients * torch.where(self.is_mean, self._noise_share(std).sqrt(), 1))
            fixed = torch.where(self.is_mean, self._mean_variance(), _CONTRAST**2)
            linear = coefficients * (std * torch.rsqrt(std.square() + fixed))
            scales.append(_Scale(coefficients, std, size, torch.cat([squashed, size, linear], dim=1)))
        return scales

    def _mean_variance(self) -> float:
        return len(self.analysis) * self.data_spec.data_std**2

    def _noise_share(self, std: Tensor) -> Tensor:
        return std.square() / (std.square() + self._mean_variance())

    def _embedding(self, noise: Tensor, lost: Tensor, white: Tensor, label: Tensor | None) -> Tensor:
        """Of the error's overall level and of its spectrum. For white noise, the second part is zero."""
        total = (noise + lost) / white
        overall = total[:, 0].mean(dim=1)
        shape = torch.cat([(total / overall[:, None, None]).log() / 8, lost / (noise + lost) / 2], dim=1)
        embedding = self.embed(overall.sqrt().clamp_max(MAX_EMBEDDED_SIGMA), label)
        return embedding + F.silu(self.spectrum_embedding(shape.flatten(1)))

    def _maps(self, profile: NoiseProfile) -> Tensor | None:
        maps = None if profile.level is None else profile.level.log(), profile.holes, profile.clipped
        like = next((each for each in maps if each is not None), None)
        if like is None:
            return None
        planes = (
            like.new_zeros(len(like), count, *like.shape[2:]) if each is None else each
            for each, count in zip(maps, (1, 1, self.data_spec.channels), strict=True)
        )
        return torch.cat(list(planes), dim=1).contiguous(memory_format=torch.channels_last)

    def _unet(self, scales: list[_Scale], maps: Tensor | None, embedding: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for depth, scale in enumerate(scales):
            x = self.stems[depth](scale.features)
            if depth:
                x = x + self.downs[depth - 1](skips[-1])
            elif maps is not None:
                x = x + self.map_stem(maps)
            elif self.map_stem.weight.requires_grad:
                # Distributed training waits for a gradient of every weight.
                x = x + 0 * self.map_stem.weight.sum()
            for block in self.before[depth]:  # type: ignore[attr-defined]
                x = block(x, embedding)
            skips.append(x)
        for depth in reversed(range(len(scales))):
            if depth < len(self.ups):
                x = _spread(self.ups[depth](x), skips[depth])
            for block in self.after[depth]:  # type: ignore[attr-defined]
                x = block(x, embedding)
        return x


def _with_edge(planes: Tensor) -> Tensor:
    return F.pad(planes, (1, 1, 1, 1), "replicate")


def _spread(coarse: Tensor, fine: Tensor) -> Tensor:
    """Add each coarse pixel's four groups of channels to the four fine pixels under it, all in channels-last order."""
    rows, channels, height, width = fine.shape
    groups = coarse.permute(0, 2, 3, 1).unflatten(3, (2, 2 * channels)).transpose(2, 3)
    total = fine.permute(0, 2, 3, 1).reshape(groups.shape) + groups
    return total.reshape(rows, height, width, channels).permute(0, 3, 1, 2)
