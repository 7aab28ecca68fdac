"""The recipe of diffusers' unconditional training example, with its own classes and its defaults."""

import math
import time

import torch
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel

from pipeline.diffusion.sde import DDPM
from pipeline.networks.architectures.diffusers_unet import DiffusersArchitecture
from pipeline.networks.prior import Prior, PriorConfig

BATCH, WARM_UP = 16, 500
NETWORK = {
    "block_out_channels": [16, 24, 40],
    "layers_per_block": 1,
    "norm_num_groups": 8,
    "down_block_types": ["DownBlock2D", "DownBlock2D", "AttnDownBlock2D"],
    "up_block_types": ["AttnUpBlock2D", "UpBlock2D", "UpBlock2D"],
}
"""A few more parameters than `tiny`."""


def learning_curve(images, rate, seconds, score, points=10):
    """Seconds, and the score of the EMA. The cosine decay ends with the time, and scoring takes none of it."""
    torch.manual_seed(0)
    network, chain, images = UNet2DModel(**NETWORK), DDPMScheduler(), torch.from_numpy(images)
    optimiser = torch.optim.AdamW(network.parameters(), rate, betas=(0.95, 0.999), weight_decay=1e-6)
    ema = EMAModel(network.parameters(), decay=0.9999, use_ema_warmup=True, inv_gamma=1, power=0.75)
    card = PriorConfig(
        network=DiffusersArchitecture(config=NETWORK), sde=DDPM(), prediction="noise", channels=3, size=(32, 32)
    )
    prior, curve, spent, step, warm = Prior(card, card.build()), [], 0, 0, 0
    while spent < seconds:
        began, step = time.perf_counter(), step + 1
        warm = spent if step <= WARM_UP else warm
        decay = (1 + math.cos(math.pi * (spent - warm) / (seconds - warm))) / 2
        optimiser.param_groups[0]["lr"] = rate * min(1, step / WARM_UP) * decay
        clean = images[torch.randint(len(images), (BATCH,))] / 127.5 - 1
        noise, times = torch.randn_like(clean), torch.randint(1000, (BATCH,))
        torch.nn.functional.mse_loss(network(chain.add_noise(clean, noise, times), times).sample, noise).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        ema.step(network.parameters())
        spent += time.perf_counter() - began
        if spent >= seconds * (len(curve) + 1) / points:
            ema.copy_to(prior.network.unet.parameters())
            curve.append((spent, score(prior)))
    return curve
