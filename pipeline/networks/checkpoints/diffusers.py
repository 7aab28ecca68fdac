"""A diffusers model and its scheduler, as a prior."""

import re
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from pipeline.errors import Refused
from pipeline.networks.architectures.diffusers_unet import DiffusersArchitecture, arguments_for
from pipeline.networks.checkpoints.diffusers_scheduler import read_scheduler
from pipeline.networks.checkpoints.hub import Folder
from pipeline.networks.checkpoints.state_dict import read_state_dict
from pipeline.networks.extras import import_extra
from pipeline.networks.prior import DataStatistics, Prior, PriorConfig, read_json, weight_shapes
from pipeline.settings import explain

INDEX = "model_index.json"
CONFIGS = ("unet/config.json", "config.json")
SCHEDULERS = ("scheduler/scheduler_config.json", "scheduler_config.json")
WEIGHTS = tuple(f"diffusion_pytorch_model.{end}" for end in ("safetensors", "bin", "fp16.safetensors", "fp16.bin"))
OLD_ATTENTION = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def load_diffusers(folder: Folder) -> Prior:
    """All that the descriptions can refuse is refused before the weights are fetched."""
    _refuse_other_parts(folder)
    config_name = _find(folder, CONFIGS)
    config = _read(folder, config_name)
    if config.get("_class_name") != "UNet2DModel":
        raise Refused(
            f"model {folder.source} is not a diffusers UNet2DModel: its _class_name is {config.get('_class_name')!r}. "
            "Use an unconditional model of pixels."
        )
    try:
        card = _card(folder, config, _read(folder, _find(folder, SCHEDULERS)))
    except ValidationError as error:
        raise Refused(f"model {folder.source}: {explain(error, [])}") from error
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        raise Refused(f"model {folder.source}: {error}.") from error
    weight_shapes(card, folder.source)
    name = _find(folder, tuple(config_name.replace("config.json", name) for name in WEIGHTS))
    source = f"{folder.source}/{name}"
    weights = read_state_dict(folder.read(name), source)
    prior = Prior.from_weights(card, _renamed(weights), source)
    _try_out(prior, folder.source)
    return prior


def _read(folder: Folder, name: str) -> dict[str, Any]:
    return read_json(folder.read(name), f"{folder.source}/{name}")


def _find(folder: Folder, names: tuple[str, ...]) -> str:
    name = folder.first(*names)
    if name is None:
        remedy = "Give the pipeline's whole folder."
        if folder.commit and not folder.remote:
            remedy = "Only the cache was read: load it once with the Hub in reach."
        raise Refused(f"model {folder.source} has neither {names[0]} nor {names[1]}. {remedy}")
    return name


def _refuse_other_parts(folder: Folder) -> None:
    """A latent model's U-Net may be a UNet2DModel with three channels. Only its autoencoder gives it away."""
    index = _read(folder, INDEX) if folder.has(INDEX) else {}
    parts = {name for name, part in index.items() if isinstance(part, list) and any(part) and name[:1] != "_"}
    parts |= {name for name in ("vae", "vqvae") if folder.has(f"{name}/config.json")}
    if others := sorted(parts - {"unet", "scheduler"}):
        raise Refused(
            f"model {folder.source} also needs its {', '.join(others)}, so it is latent or conditional. "
            "Use an unconditional model of pixels."
        )


def _card(folder: Folder, config: dict[str, Any], scheduler: dict[str, Any]) -> PriorConfig:
    training = read_scheduler(scheduler)
    channels, outputs = config.get("in_channels", 3), config.get("out_channels", 3)
    if outputs != channels * (2 if training.variance_type.startswith("learned") else 1):
        raise ValueError(
            f"in_channels is {channels} and out_channels is {outputs}, with variance_type {training.variance_type}. "
            "An unconditional model returns as many as it takes, or twice as many if variance_type is learned_range"
        )
    size = config.get("sample_size")
    if size is None:
        raise ValueError("config.json has no sample_size. Add the size of the training images")
    return PriorConfig(
        network=DiffusersArchitecture(
            config=arguments_for(import_extra("diffusers").UNet2DModel, config),
            learned_variance=training.variance_type == "learned_range",
            negated=training.negated,
        ),
        sde=training.sde,
        prediction=training.prediction,
        channels=channels,
        size=(size, size) if isinstance(size, int) else size,
        data=DataStatistics(std=training.data_std),
        provenance={"source": folder.source} | ({"revision": folder.commit} if folder.commit else {}),
    )


def _renamed(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Today's names for those of old checkpoints, which also hold the Fourier frequencies twice."""
    old = re.compile(rf"(attentions\.\d+\.)({'|'.join(OLD_ATTENTION)})(?=\.)")
    renamed = {"unet." + old.sub(lambda at: at[1] + OLD_ATTENTION[at[2]], name): each for name, each in weights.items()}
    if (frequencies := renamed.pop("unet.time_proj.W", None)) is not None:
        renamed.setdefault("unet.time_proj.weight", frequencies)
    return renamed


def _try_out(prior: Prior, source: str) -> None:
    """UNet2DModel builds with blocks that it cannot run. One small pass finds that out before a job starts."""
    try:
        prior(torch.zeros(1, prior.card.channels, 1, 1), torch.ones(1))
    except Exception as error:
        raise Refused(f"model {source} does not run in diffusers: {error}. Use another model.") from error
