"""What a run's keys leave open, settled from its images and from the prior that it starts with."""

from typing import Any

import numpy as np

from pipeline.data.images.transforms import sides
from pipeline.errors import Refused
from pipeline.networks.architectures import CustomArchitecture
from pipeline.networks.architectures.presets import PRESETS
from pipeline.networks.prior import PriorConfig, try_network
from pipeline.runtime.console import log
from pipeline.runtime.tracking.registry import Pinned, earlier_editions, pin
from pipeline.training.dataset import TrainDataset
from pipeline.training.dataset_index import DatasetIndex
from pipeline.training.statistics import measure_statistics
from pipeline.units import UNIT, ValueRange
from pipeline.version import __version__
from pipeline.workflows.common.sizes import MAX_TRAINED_SIZE, plain
from pipeline.workflows.train.config import Network, TrainConfig

MAX_OWN_SIZE, FALLBACK_SIZE = 256, 64
SETTINGS = frozenset(
    {"size", "patches", "conditional", "batch_size", "network", "sde", "prediction", "loss", "seed"}
    | {"optimiser", "learning_rate"}
)
"""The keys that a run's weights depend on, besides its data, its start and its length."""
LATER_SETTINGS = frozenset({"dropout", "ema_half_life", "augment", "noise", "range"})


def _brought(card: PriorConfig) -> dict[str, Any]:
    """The keys that a prior settles when it is trained further. A network that `train` cannot name is None."""
    presets = [Network(preset=name) for name, network in PRESETS.items() if network == card.network]
    return {
        "network": card.network if isinstance(card.network, CustomArchitecture) else next(iter(presets), None),
        "sde": card.sde,
        "prediction": card.prediction,
        # A foreign prior has always been trained further on squares.
        "size": max(card.size) if card.network.kind == "diffusers" else plain(card.size),
        "patches": card.patches,
        "conditional": bool(card.classes),
    }


def _takes_any_size(card: PriorConfig) -> bool:
    return card.patches and card.network.is_local()


def conflicting_keys(config: TrainConfig, card: PriorConfig, keeps_size: bool = False) -> list[str]:
    """The keys that were set to something other than this prior has, or can take."""
    given, brought = config.model_fields_set, _brought(card)
    if _takes_any_size(card) and not keeps_size:
        given = given - {"size"}
    bare = isinstance(config.network, Network) and config.network == Network(preset=config.network.preset)
    if brought.pop("network") is None and bare:
        given = given - {"network"}
    conflicts = ["network"] if "network" in given and config.architecture() != card.network else []
    conflicts += [key for key, value in brought.items() if key in given and getattr(config, key) not in (value, None)]
    conflicts += ["noise"] if config.noise.total() and not card.network.takes_profile() else []
    return conflicts + (["augment.scale"] if config.augment.scale != (1, 1) and not card.patches else [])


def pin_init(config: TrainConfig) -> Pinned | None:
    """The prior that `init` names. Keys that suit only an earlier edition of a built-in prior choose that edition."""
    init = pin(config.init) if config.init else None
    if init and (conflicts := conflicting_keys(config, init.prior.card)):
        for edition in earlier_editions(init):
            if not conflicting_keys(config, edition.prior.card):
                log(f"{init.uri} now has another {' and '.join(conflicts)}, so this run starts from {edition.uri}.")
                return edition
    return init


def known_range(config: TrainConfig, init: Pinned | None) -> ValueRange | None:
    """The stated range, or else that of `init`. None means that it is to be measured."""
    if config.range:
        return ValueRange(*config.range)
    return init.prior.card.units if init and init.prior.card.units != UNIT else None


def channels_of(config: TrainConfig, images: DatasetIndex, held_out: DatasetIndex, init: Pinned | None) -> int:
    """The prior's number of channels, once the images and the keys are known to suit it."""
    counts = np.bincount(images.shapes[:, 0])
    usual = int(counts.argmax())
    channels = init.prior.card.channels if init else 3 if usual == 1 and counts[3:4].any() else usual
    for part in (images, held_out):
        part.check_channels(channels)
    for key, used in (("noise", config.noise.total()), ("augment.grey", config.augment.grey)):
        if used and channels not in (1, 3):
            raise Refused(f"{key} is for grey or RGB images, but these have {channels} channels. Leave it out.")
    return channels


def _own_size(config: TrainConfig, images: DatasetIndex) -> int | tuple[int, int]:
    """Pictures are cropped to a square. Other data keeps its shape."""
    shapes = images.shapes[:, 1:]
    if config.patches or (shapes != shapes[0]).any():
        return FALLBACK_SIZE
    height, width = shapes[0].tolist()
    own = plain((height, width)) if images.survey.arrays > images.survey.pictures else min(height, width)
    return own if min(height, width) <= MAX_OWN_SIZE and max(sides(own)) <= MAX_TRAINED_SIZE else FALLBACK_SIZE


def resolved(config: TrainConfig, images: DatasetIndex, init: Pinned | None) -> TrainConfig:
    if init:
        brought = _brought(init.prior.card)
        if config.size and _takes_any_size(init.prior.card):
            brought["size"] = config.size
        # Trained on white noise alone, a prior would forget the rest.
        noise = config.noise if "noise" in config.model_fields_set else init.prior.card.noise
        config = config.model_copy(update=brought | {"network": brought["network"] or Network(), "noise": noise})
    elif (config.patches or config.noise.total()) and config.leaves_preset_open():
        network = config.network.model_copy(update={"preset": "photo" if config.noise.total() else "patch"})
        config = config.model_copy(update={"network": network})
    size, bounds = config.size or _own_size(config, images), None if images.units == UNIT else tuple(images.units)
    loss = config.loss or ("edm" if config.sde.kind == "edm" else "gamma_squared")
    return config.model_copy(
        update={"size": size, "range": bounds, "loss": loss, "learning_rate": config.rate(bool(init))}
    )


def run_settings(config: TrainConfig) -> dict[str, Any]:
    """What names a run. Keys that format 1 lacked count only where they differ from their defaults."""
    settings = config.model_dump(mode="json", include=set(SETTINGS))
    settings["network"] = config.network.model_dump(mode="json", exclude_none=True)
    return settings | config.model_dump(mode="json", include=set(LATER_SETTINGS), exclude_defaults=True)


def new_card(config: TrainConfig, dataset: TrainDataset, init: Pinned | None) -> PriorConfig:
    data = measure_statistics(dataset)
    provenance = {"run": config.run, "dataset": dataset.index.digest, "version": __version__}
    if init:
        card = init.prior.card
        # The network's scaling was learned with the first deviation, so that stays.
        data = data.model_copy(update={"std": card.data.std})
        return card.model_copy(
            update={
                "size": dataset.shape[1:],
                "range": tuple(dataset.index.units),
                "data": data,
                "noise": config.noise,
                "provenance": provenance | {"init": init.label},
            }
        )
    card = PriorConfig(
        network=config.architecture(),
        sde=config.sde,
        prediction=config.prediction,
        channels=dataset.shape[0],
        size=dataset.shape[1:],
        patches=config.patches,
        classes=dataset.index.classes,
        range=dataset.index.units,
        data=data,
        noise=config.noise,
        provenance=provenance,
    )
    if isinstance(card.network, CustomArchitecture):
        try_network(card)
    return card
