"""JPEG compression: the real codec for `degrade`, and a differentiable model of it (ITU-T T.81, JFIF) for solvers."""

import functools
import io
import math
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from pipeline.errors import BadRow
from pipeline.inverse.operators.base import Operator, Tensors
from pipeline.inverse.operators.colour import luma

_LONGEST_SIDE = 65_500  # libjpeg's limit
_RAMP = 0.25
"""The fraction of each quantisation step over which the model climbs from one level to the next."""


class Jpeg(Operator):
    """Compression artefacts. The model rounds along a ramp, and passes gradients straight through."""

    kind: Literal["jpeg"] = "jpeg"
    quality: int = Field(75, ge=1, le=100, description="The encoder's quality, on the scale of libjpeg and Pillow.")
    subsample_chroma: bool = Field(True, description="Whether colour is kept at half size (4:2:0) or whole (4:4:4).")

    def __call__(self, x: Tensor, tensors: Tensors) -> Tensor:
        _check_shape(x)
        basis, brightness_steps, colour_steps = _constants(self.quality, x.dtype, x.device)
        x = _straight_through(x, x.clamp(0, 1))
        if x.shape[1] == 1:
            y = _quantise(x - 128 / 255, basis, brightness_steps) + 128 / 255
        else:
            grey = luma(x)
            chroma = torch.cat([(x[:, 2:] - grey) / 1.772, (x[:, :1] - grey) / 1.402], 1)
            if self.subsample_chroma:
                small = _quantise(functional.avg_pool2d(_fill(chroma, 2), 2), basis, colour_steps)
                chroma = functional.interpolate(small, scale_factor=2, mode="bilinear")[..., : x.shape[2], : x.shape[3]]
            else:
                chroma = _quantise(chroma, basis, colour_steps)
            blue, red = 1.772 * chroma[:, :1], 1.402 * chroma[:, 1:]
            grey = _quantise(grey - 128 / 255, basis, brightness_steps) + 128 / 255
            y = grey + torch.cat([red, -(0.299 * red + 0.114 * blue) / 0.587, blue], 1)
        return _straight_through(y, y.clamp(0, 1))

    def simulate(self, x: Tensor, tensors: Tensors) -> Tensor:
        import numpy as np
        from PIL import Image

        _check_shape(x)
        decoded = []
        for pixels in (x.clamp(0, 1) * 255).round().byte().movedim(1, -1).squeeze(-1).numpy(force=True):
            file = io.BytesIO()
            Image.fromarray(pixels).save(
                file, "JPEG", quality=self.quality, subsampling="4:2:0" if self.subsample_chroma else "4:4:4"
            )
            decoded.append(np.atleast_3d(np.array(Image.open(file))))
        return torch.from_numpy(np.stack(decoded)).movedim(-1, 1).to(x).contiguous() / 255

    def reach(self, tensors: Tensors) -> int:
        """A block of subsampled colour."""
        return 16

    def linear(self) -> bool:
        return False


def _check_shape(x: Tensor) -> None:
    if x.shape[1] not in (1, 3) or max(x.shape[2:]) > _LONGEST_SIDE:
        raise BadRow(
            f"jpeg takes 1 or 3 channels and sides up to {_LONGEST_SIDE:,}, but its input is {list(x.shape[1:])}."
        )


@functools.lru_cache(maxsize=32)
@torch.inference_mode(False)
def _constants(quality: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The 8 × 8 DCT as a 64 × 64 matrix, and the encoder's own steps on [0, 1] for brightness and for colour."""
    from PIL import Image, JpegImagePlugin

    file = io.BytesIO()
    Image.new("RGB", (8, 8)).save(file, "JPEG", quality=quality)
    file.seek(0)
    tables = JpegImagePlugin.JpegImageFile(file).quantization
    brightness, colour = torch.tensor([tables[0], tables[1]], dtype=dtype, device=device) / 255
    index = torch.arange(8, dtype=torch.float64)
    cosines = functional.normalize((index.outer(index + 0.5) * math.pi / 8).cos())
    return torch.kron(cosines, cosines).to(device, dtype), brightness, colour


def _fill(x: Tensor, block: int) -> Tensor:
    """Repeat the last row and column up to whole blocks, as the encoder does."""
    return functional.pad(x, (0, -x.shape[3] % block, 0, -x.shape[2] % block), "replicate")


def _quantise(x: Tensor, basis: Tensor, steps: Tensor) -> Tensor:
    """Round each block's DCT. A jump would let a batch's last bit flip a whole level, so each one is a ramp."""
    filled = _fill(x.detach(), 8)
    blocks = filled.unfold(2, 8, 8).unfold(3, 8, 8)
    levels = blocks.flatten(4) @ basis.T / steps
    levels = levels.floor() + ((levels - levels.floor() - 0.5) / _RAMP + 0.5).clamp(0, 1)
    rounded = (levels * steps @ basis).reshape(blocks.shape).transpose(3, 4).reshape(filled.shape)
    return _straight_through(x, rounded[..., : x.shape[2], : x.shape[3]])


def _straight_through(x: Tensor, value: Tensor) -> Tensor:
    """`value`, with the gradient of x. The true one is zero on every level, where a solver would stay."""
    return x + (value - x).detach()
