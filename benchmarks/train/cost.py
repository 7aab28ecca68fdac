"""The arithmetic of a training step, counted without doing it."""

import torch
from torch.utils.flop_counter import FlopCounterMode

from pipeline.diffusion.sde import EDM
from pipeline.networks.architectures.presets import PRESETS
from pipeline.networks.prior import PriorConfig

SIZES = {"tiny": 32, "small": 32, "base": 32, "large": 32, "huge": 256}


def count():
    for preset, size in SIZES.items():
        card = PriorConfig(network=PRESETS[preset], sde=EDM(), prediction="edm", channels=3, size=(size, size))
        with torch.device("meta"), FlopCounterMode(display=False) as counter:
            network = card.build()
            network(torch.empty(1, 3, size, size), torch.ones(1)).sum().backward()
        millions, gflop = sum(each.numel() for each in network.parameters()) / 1e6, counter.get_total_flops() / 1e9
        print(f"{preset}: {millions:.1f}M parameters, {gflop:.3g} GFLOP for an image of {size} pixels, there and back")
