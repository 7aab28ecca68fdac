"""A small U-Net (Ronneberger et al., 2015) that tells dust, hairs, scratches and cracks from the picture."""

from functools import cache
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

WEIGHTS = Path(__file__).with_name("weights.safetensors")
STRIDE = 8
"""An image's sides must be multiples of this."""
_FEATURES, _WIDTHS = 8, (24, 48, 80)
"""The levels have a half, a quarter and an eighth of the image's side."""


class DustNetwork(nn.Module):
    """From RGB images (B, 3, H, W) on [0, 1] to the log-odds (B, 1, H, W) that a pixel is damaged."""

    def __init__(self) -> None:
        super().__init__()
        fine, middle, coarse = _WIDTHS
        self.first = nn.Conv2d(_FEATURES, fine, 4, stride=2, padding=1)
        self.before = nn.ModuleList([_Block(fine, 1), _Block(middle, 3), _Block(coarse, 3)])
        self.after = nn.ModuleList([_Block(fine, 1), _Block(middle, 3), _Block(coarse, 3)])
        self.down = nn.ModuleList(nn.Conv2d(a, b, 2, stride=2) for a, b in pairwise(_WIDTHS))
        self.up = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, stride=2) for a, b in pairwise(_WIDTHS))
        self.context = nn.Conv2d(coarse, coarse, 1)
        self.last = nn.Conv2d(fine, 4, 1)

    def forward(self, images: Tensor) -> Tensor:
        x, skips = self.first(_features(images)), []
        for block, down in zip(self.before, self.down, strict=False):
            skips.append(x := block(x))
            x = down(x)
        x = self.before[-1](x)
        # One speck among many is likelier to be dust, and one among letters a full stop.
        x = self.after[-1](x + self.context(_mean(_mean(x.relu(), 1, 13), 13, 1)))
        for level in reversed(range(len(skips))):
            x = self.after[level](self.up[level](x) + skips[level])
        return F.pixel_shuffle(self.last(x), 2)


class _Block(nn.Module):
    def __init__(self, width: int, second_side: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.second = nn.Conv2d(width, width, second_side, padding=second_side // 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x).relu_()).add_(x)


@cache
def shipped(device: torch.device) -> DustNetwork:
    """As scripts/train_dust.py trained it."""
    with torch.device("meta"):  # Initial weights would draw from the caller's random numbers.
        network = DustNetwork()
    network.load_state_dict(load_file(WEIGHTS), assign=True)
    return network.requires_grad_(False).to(device, torch.float32)


def _mean(x: Tensor, height: int, width: int) -> Tensor:
    return F.avg_pool2d(x, (height, width), 1, (height // 2, width // 2), count_include_pad=False)


def _smooth(x: Tensor, factor: int) -> Tensor:
    return F.interpolate(_mean(F.avg_pool2d(x, factor), 3, 3), scale_factor=factor, mode="bilinear")


def _features(images: Tensor) -> Tensor:
    """Tone, and detail on a compressed scale, by itself and against the detail around it.

    Film is scratched along its length, so the detail is also averaged along rows and along columns, which brings a
    faint scratch out of the grain.
    """
    red, green, blue = images.split(1, dim=1)
    planes = torch.cat([(red + green + blue) / 3, red - blue, green - (red + blue) / 2], dim=1)
    detail = planes - _smooth(planes, 4)
    relative = detail[:, :1] / (_smooth(detail[:, :1].abs(), STRIDE) + 0.004)
    bounded = relative.clamp(-3, 3)
    lines = [F.conv2d(bounded, bounded.new_full((1, 1, *size), 0.1), padding="same") for size in ((1, 15), (15, 1))]
    compressed = detail / (detail.abs() * 0.25 + 0.002).sqrt()
    features = [4 * planes[:, :1] - 2, 4 * planes[:, 1:2], compressed, relative / 2, *lines]
    return torch.cat(features, dim=1).contiguous(memory_format=torch.channels_last)
