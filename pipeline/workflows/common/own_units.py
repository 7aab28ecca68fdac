"""What a prior's range means for a job that writes its images, or that reads picture files."""

from typing import Any, TypeVar

from pipeline.errors import Refused
from pipeline.networks.prior import PriorConfig
from pipeline.runtime.console import log
from pipeline.units import UNIT

ConfigWithFormat = TypeVar("ConfigWithFormat", bound=Any)


def with_suitable_format(config: ConfigWithFormat, card: PriorConfig) -> ConfigWithFormat:
    """Unless `format` is given, results are floats wherever a PNG would lose their units or their channels."""
    if "format" not in config.model_fields_set and (card.units != UNIT or card.channels not in (1, 3)):
        return config.model_copy(update={"format": "tensor"})
    if config.format == "png" and card.units != UNIT:
        log(f"format is png, so results show the range {card.units} in 8 bits. format=tensor keeps their units.")
    return config


def check_suits_pictures(model: str, card: PriorConfig) -> None:
    if card.units != UNIT:
        raise Refused(
            f"model {model} works in its data's own units, on {card.units}, but input is an archive of pictures, "
            "whose copies could not keep those. Give measurements in Parquet, or call pipeline.reconstruct."
        )
