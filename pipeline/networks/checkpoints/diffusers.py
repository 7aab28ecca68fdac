"""A diffusers model and its scheduler, as a prior."""

import posixpath
import re
from itertools import takewhile
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from pipeline.errors import Refused
from pipeline.networks.architectures.diffusers_unet import DiffusersArchitecture, arguments_for
from pipeline.networks.checkpoints.diffusers_scheduler import read_scheduler
from pipeline.networks.checkpoints.diffusers_weights import STEM, choose_weights, read_weights, variant_of
from pipeline.networks.checkpoints.hub import Folder
from pipeline.networks.extras import import_extra
from pipeline.networks.prior import DataStatistics, Prior, PriorConfig, read_json, weight_shapes
from pipeline.settings import explain

INDEX = "model_index.json"
CONFIG = "config.json"
EMA_CONFIG = f"unet_ema/{CONFIG}"
CONFIGS = (EMA_CONFIG, f"unet/{CONFIG}", CONFIG)
SCHEDULERS = ("scheduler/scheduler_config.json", "scheduler_config.json")
OLD_ATTENTION = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_FIRST_EDITION = tuple(f"{STEM}.{end}" for end in ("safetensors", "bin", "fp16.safetensors", "fp16.bin"))
# diffusers' training script writes OUTPUT/checkpoint-N/unet_ema, and the scheduler only to OUTPUT/scheduler.
_PART_OF_A_RUN = re.compile(r"(?<![a-z])(?:unet|ema|checkpoints?|ckpts?)(?![a-z])", re.IGNORECASE)
_USUAL_SCHEDULER = (
    '{"_class_name": "DDPMScheduler", "num_train_timesteps": 1000, "beta_schedule": "linear", '
    '"prediction_type": "epsilon"}'
)


def load_diffusers(folder: Folder, weights: str | None = None) -> Prior:
    """The EMA network if the folder has one, or else its only network. `weights` names one file of the folder."""
    config = folder.first(CONFIG) if weights else folder.first(*CONFIGS)
    if config is None:
        _refuse_other_parts(folder, "")
        wanted = f"no {CONFIG} beside it" if weights else f"neither unet/{CONFIG} nor {CONFIG}"
        raise Refused(f"model {folder.source} has {wanted}. {folder.remedy('Copy it from the saved network.')}")
    return _load(folder, config, weights)


def first_edition(folder: Folder) -> tuple[str, Prior] | None:
    """The weights that this folder stood for before EMA weights, variants and shards were read, and their address."""
    config = folder.first(*CONFIGS[1:])
    weights = config and folder.first(*(config.replace(CONFIG, name) for name in _FIRST_EDITION))
    if not (config and weights and folder.first(*SCHEDULERS)):
        return None
    return folder.address(weights), _load(folder, config, weights)


def _load(folder: Folder, config_name: str, weights: str | None) -> Prior:
    """All that the descriptions can refuse is refused before the weights are fetched."""
    _refuse_other_parts(folder, "")
    config = _read(folder, config_name)
    if config.get("_class_name") != "UNet2DModel":
        raise Refused(
            f"model {folder.source} is not a diffusers UNet2DModel: its _class_name is {config.get('_class_name')!r}. "
            "Use an unconditional model of pixels."
        )
    scheduler = _find_scheduler(folder, config_name)
    try:
        card = _card(folder, config, _read(folder, scheduler))
    except ValidationError as error:
        raise Refused(f"model {folder.source}: {explain(error, [])}") from error
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        raise Refused(f"model {folder.source}: {error}.") from error
    weight_shapes(card, folder.source)
    name = weights or choose_weights(folder, posixpath.dirname(config_name))
    chosen = config_name == EMA_CONFIG or variant_of(name) or name.endswith(".json")
    if chosen or scheduler not in SCHEDULERS:
        taken = {"weights": folder.address(name), "scheduler": folder.address(scheduler)}
        card = card.model_copy(update={"provenance": card.provenance | taken})
    prior = Prior.from_weights(card, _renamed(read_weights(folder, name)), folder.address(name))
    _try_out(prior, folder.source)
    return prior


def _read(folder: Folder, name: str) -> dict[str, Any]:
    return read_json(folder.read(name), folder.address(name))


def _find_scheduler(folder: Folder, config: str) -> str:
    """The nearest one: in the folder, beside the network, or above for as long as the folders are parts of a run."""
    levels = len(list(takewhile(_PART_OF_A_RUN.search, reversed(folder.root.parts))))
    for place in dict.fromkeys(["", config.removesuffix(CONFIG), *("../" * (up + 1) for up in range(levels))]):
        _refuse_other_parts(folder, place)
        if name := folder.first(*(place + name for name in SCHEDULERS)):
            return name
    # A guess would load without complaint, and give wrong images if the model predicts anything but the noise.
    remedy = (
        f"{'Download it, and copy' if folder.commit else 'Copy'} the folder scheduler of its pipeline into it. "
        "Or write that file yourself. For the defaults of diffusers' train_unconditional.py, it is " + _USUAL_SCHEDULER
    )
    raise Refused(
        f"model {folder.source} has no {SCHEDULERS[1]} in or above it, to say which noise levels and prediction "
        f"it was trained with. {folder.remedy(remedy)}"
    )


def _refuse_other_parts(folder: Folder, place: str) -> None:
    """A latent model's U-Net may be a UNet2DModel with three channels. Only its autoencoder gives it away."""
    index = _read(folder, place + INDEX) if folder.has(place + INDEX) else {}
    parts = {name for name, part in index.items() if isinstance(part, list) and any(part) and name[:1] != "_"}
    parts |= {name for name in ("vae", "vqvae") if folder.has(f"{place}{name}/{CONFIG}")}
    if others := sorted(parts - {"unet", "unet_ema", "scheduler"}):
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
