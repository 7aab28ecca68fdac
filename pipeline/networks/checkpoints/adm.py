"""An ADM state dict, as a prior. Its shapes give the architecture, and a JSON file beside it may give the rest."""

import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, ValidationError, model_validator
from torch import Tensor

from pipeline.diffusion.sde import DDPM
from pipeline.errors import Refused
from pipeline.networks.architectures.adm import ADMArchitecture, AttentionOrder
from pipeline.networks.architectures.ddpm_timesteps import MAX_BETA, MAX_TIMESTEPS
from pipeline.networks.checkpoints.hub import Folder
from pipeline.networks.checkpoints.state_dict import read_state_dict
from pipeline.networks.prior import Prior, PriorConfig, Side, read_json
from pipeline.settings import Settings, explain

# deepinv stores its schedule among the weights.
TABLES = ("sqrt_alphas_cumprod", "sqrt_1m_alphas_cumprod")


class ADMOverrides(Settings):
    """What shapes cannot tell. The defaults are those of DPS's checkpoints and of ADM's unconditional ones."""

    size: Side = 256
    head_width: PositiveInt = 64
    heads: PositiveInt | None = None
    attention_order: AttentionOrder = "legacy"
    schedule: Literal["linear", "cosine"] = "linear"
    timesteps: int = Field(1000, ge=25, le=MAX_TIMESTEPS)
    rescale_timesteps: bool = False
    prediction: Literal["noise", "clean"] = "noise"

    @model_validator(mode="after")
    def _heads_are_stated_once(self) -> Self:
        if self.heads and "head_width" in self.model_fields_set:
            raise ValueError("heads and head_width say the same thing. Keep one")
        return self

    def process(self, learned_variance: bool) -> DDPM:
        steps = self.timesteps
        variance: Literal["small", "large"] = "small" if learned_variance else "large"
        if self.schedule == "linear":
            # Scaled so that a chain of any length ends about as noisy as that of 1,000 steps.
            return DDPM(timesteps=steps, beta_start=0.1 / steps, beta_end=20 / steps, variance=variance)
        # Nichol and Dhariwal, Improved DDPM, eq. 17.
        signal = [math.cos((step / steps + 0.008) / 1.008 * math.pi / 2) ** 2 for step in range(steps + 1)]
        betas = tuple(min(1 - after / before, MAX_BETA) for before, after in itertools.pairwise(signal))
        return DDPM(timesteps=steps, betas=betas, variance=variance)


def load_adm(path: Path) -> Prior:
    folder, source, beside = Folder(str(path.parent), path.parent), str(path), path.with_suffix(".json")
    stored = read_state_dict(folder.read(path.name), source)
    weights = {name.removeprefix("module."): value for name, value in stored.items() if name not in TABLES}
    if "label_emb.weight" in weights:
        raise Refused(f"model {source} is class-conditional. Use an unconditional checkpoint.")
    try:
        channels, shape = _infer(weights, source)
    except (KeyError, IndexError) as error:
        raise Refused(
            f"model {source} is not an ADM state dict: it lacks the weight {error}. "
            "For a prior of ours or a diffusers model, give the folder."
        ) from error
    try:
        stated = ADMOverrides.model_validate(
            read_json(folder.read(beside.name), str(beside)) if beside.is_file() else {}
        )
    except ValidationError as error:
        raise Refused(f"{beside}: {explain(error, [ADMOverrides])}") from error
    try:
        network = ADMArchitecture(
            **shape,
            **stated.model_dump(include={"head_width", "heads", "attention_order"}),
            time_scale=1000 / stated.timesteps if stated.rescale_timesteps else 1,
        )
        card = PriorConfig(
            network=network,
            sde=stated.process(network.learned_variance),
            prediction=stated.prediction,
            channels=channels,
            size=(stated.size, stated.size),
            provenance={"source": source},
        )
    except ValidationError as error:
        fault = explain(error, [ADMArchitecture])
        raise Refused(f"model {source}: {fault} State what its shapes cannot tell in {beside.name}.") from error
    return Prior.from_weights(card, weights, source)


def _infer(weights: Mapping[str, Tensor], source: str) -> tuple[int, dict[str, Any]]:
    """The image's channels, and the architecture. `Prior.from_weights` then checks every weight against it."""
    features = weights["time_embed.0.weight"].shape[1]
    channels, outputs = weights["input_blocks.0.0.weight"].shape[1], weights["out.2.weight"].shape[0]
    # ADM's upsamplers take the image and its low-resolution version, and return noise and variance: six and six.
    if outputs not in (channels, 2 * channels) or channels == outputs == 6:
        raise Refused(
            f"model {source} takes {channels} channels and returns {outputs}, so it is conditioned on another image. "
            "Use an unconditional checkpoint."
        )

    def count(part: str) -> int:
        return len({name.split(".")[1] for name in weights if name.startswith(part + ".")})

    # A block that halves the image has the shapes of any other. On the way up, a level ends in one extra layer.
    stages = count("output_blocks")
    doubling = [
        name
        for index, position, layer in itertools.product(range(stages), (1, 2), ("in_layers.2", "conv"))
        if (name := f"output_blocks.{index}.{position}.{layer}.weight") in weights
    ]
    per_level = stages // (len(doubling) + 1)
    firsts = [f"input_blocks.{1 + level * per_level}" for level in range(len(doubling) + 1)]
    widths = [weights[f"{first}.0.in_layers.2.weight"].shape[0] for first in firsts]
    return channels, {
        "time_features": features,
        "widths": widths,
        "blocks": per_level - 1,
        "attention": [level for level, first in enumerate(firsts) if f"{first}.1.qkv.weight" in weights],
        "scale_shift": weights["middle_block.0.emb_layers.1.weight"].shape[0] == 2 * widths[-1],
        "resampling": "convolution" if any(".conv." in name for name in doubling) else "block",
        "learned_variance": outputs == 2 * channels,
    }
