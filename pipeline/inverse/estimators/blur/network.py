"""A small network that says from a survey whether a picture is sharp, soft or shaken, and by how much.

It attends to the patches that tell the most (Ilse et al., Attention-based Deep Multiple Instance Learning, 2018), so
one sharp subject outweighs any amount of blurred background. `scripts/train_blur.py` trains it.
"""

from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from pipeline.inverse.estimators.blur.survey import PATCH_FEATURES, PICTURE_FEATURES, Survey

WEIGHTS = Path(__file__).with_name("weights.safetensors")
SHARP, SOFT, SHAKEN = range(3)
OWN_WIDTH = 0.5
"""The network predicts log hypot(width, OWN_WIDTH), since a sharp photograph has about this much blur of its own."""
_WIDTH, _HEADS = 64, 4


class Reading(NamedTuple):
    sharp: float
    soft: float
    shaken: float
    """Three probabilities. A picture with any sharp part counts as sharp."""
    width: float
    """The standard deviation of the blur along one axis, in pixels, if it is soft focus."""
    disc: float
    """The share of its variance that is a disc's. The rest is a Gaussian's."""
    length: float
    """The standard deviation along the blur's longest axis, if it is a shake."""


class BlurNetwork(nn.Module):
    patch_scale: Tensor
    picture_scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name, count in (("patch_scale", PATCH_FEATURES), ("picture_scale", PICTURE_FEATURES)):
            self.register_buffer(name, torch.stack([torch.zeros(count), torch.ones(count)]))
        self.each = nn.Sequential(nn.Linear(PATCH_FEATURES, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, _WIDTH), nn.SiLU())
        self.attention = nn.Linear(_WIDTH, _HEADS)
        self.common = nn.Sequential(nn.Linear(PICTURE_FEATURES, _WIDTH // 2), nn.SiLU())
        self.head = nn.Sequential(
            nn.Linear(_WIDTH * 5 // 2, 2 * _WIDTH),
            nn.SiLU(),
            nn.Linear(2 * _WIDTH, _WIDTH),
            nn.SiLU(),
            nn.Linear(_WIDTH, 7),
        )

    def forward(self, patches: Tensor, picture: Tensor) -> Tensor:
        """(B, 7): three logits, the log width, the log of its error, the disc's logit, and the log length."""
        each = self.each((patches - self.patch_scale[0]) / self.patch_scale[1])
        weights = self.attention(each).softmax(dim=1)
        attended = (each.unflatten(2, (_HEADS, -1)) * weights[..., None]).sum(dim=1).flatten(1)
        common = self.common((picture - self.picture_scale[0]) / self.picture_scale[1])
        return self.head(torch.cat([attended, each.mean(dim=1), common], dim=1))


@torch.no_grad()
def read(found: Survey) -> Reading:
    output = _network(found.patches.device)(found.patches[None], found.picture[None])[0].cpu()
    sharp, soft, shaken = output[:3].softmax(dim=0).tolist()
    width = (output[3].exp() ** 2 - OWN_WIDTH**2).clamp_min(0).sqrt()
    return Reading(sharp, soft, shaken, float(width), float(output[5].sigmoid()), float(output[6].exp()))


@lru_cache(maxsize=4)
@torch.inference_mode(False)
def _network(device: torch.device) -> BlurNetwork:
    with torch.random.fork_rng(devices=[]):
        network = BlurNetwork()
    network.load_state_dict(load_file(WEIGHTS))
    return network.requires_grad_(False).to(device, torch.float32)
