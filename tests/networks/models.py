"""Small random models of each kind."""

import json
from pathlib import Path

import torch
from safetensors import safe_open

from pipeline.diffusion.sde import VP
from pipeline.networks.architectures.presets import PRESETS
from pipeline.networks.prior import Prior, PriorConfig
from tests.networks.seeded_weights import seeded_weights

ADM_FIXTURE = Path(__file__).with_name("adm_fixture.safetensors")
UNET = {
    "sample_size": 8,
    "block_out_channels": (8, 16),
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
}
NCSNPP = {
    "time_embedding_type": "fourier",
    "center_input_sample": True,
    "norm_num_groups": None,
    "block_out_channels": (32, 32),
    "down_block_types": ("SkipDownBlock2D", "AttnSkipDownBlock2D"),
    "up_block_types": ("AttnSkipUpBlock2D", "SkipUpBlock2D"),
}


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def own_prior(preset="tiny", channels=3, classes=()):
    """No layer is left at zero, so every part shows in the output."""
    card = PriorConfig(
        network=PRESETS[preset], sde=VP(), prediction="edm", channels=channels, size=(8, 8), classes=classes
    )
    network = card.build()
    network.load_state_dict(seeded_weights({name: value.shape for name, value in network.state_dict().items()}))
    return Prior(card, network)


def save_diffusers(folder, scheduler=None, **changes):
    """Saved by diffusers, in the flat layout. Returns its network."""
    import diffusers

    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(**UNET | changes).eval().requires_grad_(False)
    unet.save_pretrained(folder)
    (diffusers.DDPMScheduler() if scheduler is None else scheduler).save_pretrained(folder)
    return unet


def adm_weights(name):
    with safe_open(ADM_FIXTURE, "pt") as fixture:
        return seeded_weights(json.loads(fixture.metadata()[name]))


def save_adm(path, weights, **stated):
    torch.save(weights, path)
    if stated:
        path.with_suffix(".json").write_text(json.dumps(stated))
    return path


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
