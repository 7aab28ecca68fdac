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
_WIDTHS = (8, 24, 40, 56)


class DustNetwork(nn.Module):
    """From RGB images (B, 3, H, W) on [0, 1] to the log-odds (B, 1, H, W) that a pixel is damaged."""

    def __init__(self) -> None:
        super().__init__()
        fine, *_, coarse = _WIDTHS
        self.first = nn.Conv2d(8, fine, 3, padding=1)
        self.down = nn.ModuleList(nn.Sequential(_layer(a, b, stride=2), _layer(b, b)) for a, b in pairwise(_WIDTHS))
        self.context = nn.Conv2d(coarse, coarse, 1)
        self.up = nn.ModuleList(nn.Sequential(_layer(b, b), nn.Conv2d(b, a, 1)) for a, b in pairwise(_WIDTHS))
        self.last = nn.Sequential(nn.Conv2d(fine, fine, 3, padding=1), nn.ReLU(inplace=True), nn.Conv2d(fine, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        x, skips = self.first(_features(images)), []
        for down in self.down:
            skips.append(x)
            x = down(x.relu())
        # One speck among many is likelier to be dust, and one among letters a full stop.
        x = x + self.context(_mean(_mean(x, 1, 13), 13, 1))
        for up in reversed(self.up):
            x = (F.interpolate(up(x), scale_factor=2) + skips.pop()).relu_()
        return self.last(x)


@cache
def shipped(device: torch.device) -> DustNetwork:
    """As scripts/train_dust.py trained it."""
    with torch.device("meta"):  # Initial weights would draw from the caller's random numbers.
        network = DustNetwork()
    network.load_state_dict(load_file(WEIGHTS), assign=True)
    return network.eval().requires_grad_(False).to(device, torch.float32)


def _layer(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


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
