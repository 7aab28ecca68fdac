"""The keys of `train`, which `retrain` shares."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PositiveInt,
    SerializeAsAny,
    ValidationError,
    field_validator,
    model_validator,
)

from pipeline.diffusion.losses import Weighting
from pipeline.diffusion.noise_profile import NoiseMix
from pipeline.diffusion.prediction import Prediction
from pipeline.diffusion.sde import EDM, AnyProcess
from pipeline.networks.architectures.base import Architecture, CustomArchitecture
from pipeline.networks.architectures.presets import PRESETS, OwnArchitecture, Preset
from pipeline.networks.architectures.unet import Widths
from pipeline.settings import Settings
from pipeline.training.augmentation import Augmentation
from pipeline.training.ema import MAX_HALF_LIFE_IMAGES
from pipeline.training.learner import Optimiser
from pipeline.units import Range
from pipeline.workflows.common.config import IMAGES, PathOrUri, RayConfig, as_fraction
from pipeline.workflows.common.sizes import TrainedSize

COMPILED_STEPS = 2000
FINE_TUNING = 10
"""A prior that is trained further gets a rate this many times lower."""
_SECONDS = {"s": 1, "m": 60, "h": 3600}
_INTERVAL = re.compile(r"(\d+(?:\.\d+)?) *(?:(s)(?:ec|econds?)?|(m)(?:in|inutes?)?|(h)(?:ours?)?)", re.IGNORECASE)

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$", max_length=128, coerce_numbers_to_str=True)]


def share_or_place(value: Any, allowed: str) -> Any:
    with suppress(TypeError, ValueError):
        value = float(as_fraction(value))
    if isinstance(value, float) and not 0 <= value < 1:
        raise ValueError(f"it is {value:g}, but must be a fraction {allowed}, such as 0.1, or a place")
    return value


class Network(Settings):
    preset: Preset = Field(
        "small",
        description="tiny has 0.3M parameters, small 4M, base 23M, large 44M, and huge, for 256 pixels, 102M. "
        "patch has 1.2M, takes images of any size, and is the default with patches=true. "
        "photo has 4.6M, is like it, and can be told of the damage that `noise` adds. It is the default then.",
    )
    widths: Widths | None = Field(
        None, description="Channels at each level, finest first, in place of the preset's. Multiples of 8."
    )
    blocks: int | None = Field(
        None, ge=1, le=16, description="Residual blocks in each level, each way, in place of the preset's."
    )

    def architecture(self) -> OwnArchitecture:
        return PRESETS[self.preset].model_copy(update=self.model_dump(exclude={"preset"}, exclude_none=True))


def _preset_or_plugin(value: Any) -> Any:
    """A `kind` names a plugin's network. Without one, the keys are those of a preset."""
    named = "kind" in value if isinstance(value, Mapping) else str(value).lower() in Architecture.kinds
    if not (named or isinstance(value, Architecture)):
        return Network.model_validate(value)
    try:
        return CustomArchitecture.parse(value)
    except ValidationError:
        raise
    except ValueError as error:
        raise ValueError(f"{error}. For a built-in network, set network.preset") from None


class TrainConfig(RayConfig):
    input: PathOrUri = Field(description=IMAGES)
    name: Name = Field(description="The registered model's name: letters, digits, and _ . -")
    init: PathOrUri | None = Field(
        None,
        description="A model to train further. It brings its network, process, prediction, size and classes. "
        "In train, the presets patch and photo can go on with patches of another size.",
    )
    size: TrainedSize | None = Field(
        None,
        description="The side to train at, or height and width, as [16,24]. "
        "By default the images' own, or 64 if they differ or pass 256.",
    )
    range: Range | None = Field(
        None,
        description="The lowest and highest value in the data's own units, such as [-1000,2000]. Others are clipped. "
        "By default [0,1] for pictures, and measured for other data.",
    )
    patches: bool = Field(False, description="Cut random patches of that size, instead of resizing whole images.")
    conditional: bool = Field(False, description="Learn classes, from folder names or a label column.")
    steps: int = Field(10_000, ge=1, le=10**8, description="Optimisation steps.")
    batch_size: int = Field(64, ge=1, le=65_536, description="Images a step, over all workers.")
    micro_batch: PositiveInt | Literal["auto"] = Field(
        "auto", description="The most images in one pass of a worker. Gradients add up to the batch. auto: what fits."
    )
    optimiser: Optimiser = Field("muon", description="muon leaves the first and last layers, and all vectors, to Adam.")
    learning_rate: float | None = Field(
        None, gt=0, description="The highest. It warms up, and decays to the end. By default, it follows from steps."
    )
    compile: bool | Literal["auto"] = Field(
        "auto", description=f"Use torch.compile. auto does so on GPUs, in a run of {COMPILED_STEPS:,} steps or more."
    )
    validation: Annotated[float, Field(ge=0, lt=1)] | PathOrUri | None = Field(
        None,
        description="For validation_error: a fraction of `input` to hold out, 0 for none, or a place with others. "
        "By default 2%, 128 images at most, and none of fewer than 32.",
    )
    network: Annotated[SerializeAsAny[Network | CustomArchitecture], BeforeValidator(_preset_or_plugin)] = Network()
    dropout: float = Field(0, ge=0, lt=1, description="The share of hidden values dropped. 0.1 suits a small dataset.")
    ema_half_life: PositiveInt = Field(
        MAX_HALF_LIFE_IMAGES,
        description="The half-life of the weights' average, in images. It never exceeds 5% of those seen so far.",
    )
    augment: Augmentation = Augmentation()
    noise: NoiseMix = NoiseMix()
    sde: AnyProcess = Field(EDM(), description="The forward process.")
    prediction: Prediction = Field("edm", description="What the network outputs. edm mixes the image and the noise.")
    loss: Weighting | None = Field(
        None, description="Its weighting. By default edm for sde.kind=edm, else gamma_squared."
    )
    run: Name | None = Field(None, description="The run to start or resume. By default, name and a digest of the rest.")
    checkpoints: PathOrUri | None = Field(
        None, description="Where runs keep checkpoints. By default, in SCOREPIPE_HOME."
    )
    checkpoint_every: PositiveInt | str = Field("10m", description="Steps, or a time such as 30s, 10m or 2h.")
    previews: bool = Field(True, description="Log a grid of samples with each checkpoint.")

    @field_validator("checkpoint_every")
    @classmethod
    def _is_an_interval(cls, value: int | str) -> int | str:
        if isinstance(value, str) and not _INTERVAL.fullmatch(value):
            raise ValueError(f'it is "{value}", but must be a number of steps, or a time such as 30s, 10m or 2h')
        return value

    @field_validator("validation", mode="before")
    @classmethod
    def _validation_is_a_share(cls, value: Any) -> Any:
        return share_or_place(value, "from 0 to below 1")

    @model_validator(mode="after")
    def _suits_the_network(self) -> Self:
        if self.noise.total() and not (self.leaves_preset_open() or self.architecture().takes_profile()):
            name = self.network.preset if isinstance(self.network, Network) else self.network.kind
            raise ValueError(
                f"noise needs a network that can be told of it, and {name} cannot. Use network.preset=photo"
            )
        if self.augment.scale != (1, 1) and not (self.patches or self.init):
            raise ValueError("augment.scale applies to patches. Add patches=true, or leave it out")
        return self

    def architecture(self) -> Architecture:
        return self.network.architecture() if isinstance(self.network, Network) else self.network

    def leaves_preset_open(self) -> bool:
        """Whether the preset is to follow from the other keys."""
        return isinstance(self.network, Network) and "preset" not in self.network.model_fields_set

    def rate(self, init: bool) -> float:
        """A short run has to move fast. The rule was fitted to runs of some hundred to some thousand steps."""
        usual = 1e-3 if self.optimiser == "adam" else min(1e-2, 0.3 / self.steps**0.5)
        return self.learning_rate or float(f"{usual / (FINE_TUNING if init else 1):.2g}")

    def interval(self) -> tuple[int | None, float | None]:
        """The interval between checkpoints, as (steps, None) or (None, seconds)."""
        found = _INTERVAL.fullmatch(str(self.checkpoint_every))
        if not found:
            return int(self.checkpoint_every), None
        return None, float(found[1]) * _SECONDS[found[found.lastindex or 2].lower()]
