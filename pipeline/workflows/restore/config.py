"""The keys of `restore`."""

import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from pipeline.configuration import to_arguments
from pipeline.data.images.writer import Compression
from pipeline.inverse.calibration import MOST_LEVEL, check_request
from pipeline.inverse.estimators import AnyEstimator
from pipeline.inverse.noise import AnyNoise
from pipeline.inverse.operators import AnyOperator, Blur, Chain, Downsample, Operator
from pipeline.inverse.repair import Kinds, Repair, Unsure
from pipeline.inverse.solvers import AnySolver, Auto
from pipeline.inverse.tiling import LEAST_SIDE
from pipeline.networks.loading import PHOTO
from pipeline.workflows.common.config import MODEL, BatchConfig, PathOrUri, as_fraction
from pipeline.workflows.common.operator_files import KERNEL


def _spelt(name: Any) -> Any:
    name = name.strip().lower().removeprefix(".") if isinstance(name, str) else name
    return {"jpg": "jpeg", "tif": "tiff", "jpeg2000": "jp2"}.get(name, name) if isinstance(name, str) else name


PER_FILE = (
    "strength",
    "repair",
    "unsure",
    "keep_grain",
    "enlarge",
    "operator",
    "kernel",
    "noise",
    "solver",
    "samples",
    "seed",
)
"""The keys that may differ from one file of an archive to the next."""


def _steps(operator: Operator | None) -> tuple[Operator, ...]:
    return operator.operators if isinstance(operator, Chain) else (operator,) if operator else ()


class RestoreConfig(BatchConfig):
    input: PathOrUri = Field(
        description="An archive of image files, or measurements in Parquet: a file, folder or pattern."
    )
    output: PathOrUri = Field(description="The folder for images/, results/, summary.json and report.html.")
    model: PathOrUri = Field(PHOTO, description=MODEL)
    solver: AnySolver = Field(Auto(), description="How each row is solved.")
    operator: AnyOperator | None = Field(None, description="The damage besides noise, unless a row names its own.")
    noise: AnyNoise | None = Field(
        None, description="Unless a row names its own. In an archive, it is by default estimated for each image."
    )
    strength: float = Field(1.0, ge=0, le=100, description="Multiplies the noise level. 0.5 keeps more grain, 2 less.")
    repair: Kinds = Field(
        ("noise",),
        description="The damage to find unaided: a list from noise, dust, blur and fading, or all, or none. "
        "Damage that is stated is undone too.",
    )
    unsure: Unsure = Field(
        "leave", description="What becomes of dust, blur or fading that could also be a part of the picture."
    )
    keep_grain: float = Field(0.0, ge=0, le=1, description="The share of the removed grain that is put back.")
    enlarge: int = Field(1, ge=1, le=16, description="Make each side so many times as long.")
    estimators: tuple[AnyEstimator, ...] = Field(
        (), description="Plugins' estimators, which look for further damage in each picture, in this order."
    )
    label: str | None = Field(
        None, coerce_numbers_to_str=True, description="The class of all images, for a conditional prior."
    )
    overrides: PathOrUri | None = Field(
        None, description="A CSV file with a column path, and one for each setting that some files are to have."
    )
    masks: PathOrUri | None = Field(
        None, description="A folder that mirrors the archive, or one file for all: white where an image is damaged."
    )
    kernel: PathOrUri | None = Field(None, description=f"{KERNEL} It serves a whole archive.")
    samples: int = Field(
        1, ge=1, le=10_000, description="Draws for each row. With several, the result is their mean, with a spread map."
    )
    keep_draws: bool = Field(False, description="With samples, store each measurement's draws too.")
    interval: Annotated[Annotated[float, Field(gt=0, le=MOST_LEVEL)] | None, BeforeValidator(as_fraction)] = Field(
        None, description="With samples and calibration: give bounds that cover this share of pixels, such as 0.9."
    )
    calibration: PathOrUri | None = Field(
        None, description="Measurements like the input's, each with its truth, on which the bounds are calibrated."
    )
    format: Annotated[Literal["png", "tiff", "jpeg", "jp2", "same", "tensor"], BeforeValidator(_spelt)] = Field(
        "png",
        description="Of an archive's copies. same keeps each original's. For measurements: png, or tensor for floats, "
        "which is the default for a prior with a range of its own.",
    )
    names: Literal["suffixed", "same"] = Field(
        "suffixed",
        description="The copy of a.tif is a.tif.png, or with same, a.tif. same also makes format=same the default.",
    )
    compression: Compression = Field("deflate", description="Of TIFF copies. All are lossless.")
    previews: Literal["auto", "all", "none"] = Field(
        "auto",
        description="Pictures for review.html. auto stores full-size ones only of files that a browser cannot open.",
    )
    recheck: bool = Field(
        True,
        description="Read every finished file to see if it has changed. false trusts its size and modification time.",
    )
    batch_size: PositiveInt | Literal["auto"] = Field("auto", description="Rows that a worker solves at once.")
    tile: int | None = Field(
        None, ge=LEAST_SIDE, description="The longest side that the network takes at once. By default, the prior says."
    )
    limit: PositiveInt | None = Field(
        None, description="Only the first so many rows, and an estimate for the rest. A later run goes on from there."
    )

    @model_validator(mode="before")
    @classmethod
    def _same_names_keep_the_format(cls, values: Any) -> Any:
        return {"format": "same"} | values if isinstance(values, dict) and values.get("names") == "same" else values

    @model_validator(mode="after")
    def _enlarges_once(self) -> Self:
        if self.enlarge > 1 and any(isinstance(each, Downsample) for each in _steps(self.operator)):
            raise ValueError("enlarge and operator=downsample ask for the same. Leave out one of the two")
        return self

    @model_validator(mode="after")
    def _draws_stay_as_they_are(self) -> Self:
        Repair(self.repair, keep_grain=self.keep_grain).check_uncertainty(self.interval, self.keep_draws)
        return self

    def whole_operator(self) -> Operator | None:
        """`operator`, with the shrinking that `enlarge` undoes. A stated blur is in the pixels of the original."""
        if self.enlarge == 1:
            return self.operator
        steps = Downsample(factor=self.enlarge), *_steps(self.operator or (Blur() if self.kernel else None))
        return Chain(operators=steps) if len(steps) > 1 else steps[0]

    @model_validator(mode="after")
    def _uncertainty_has_what_it_needs(self) -> Self:
        check_request(self.samples, self.keep_draws, self.interval, self.calibration is not None)
        return self

    def stated(self) -> dict[str, Any]:
        """The keys that were given, to add others to. A solver that was not given may then follow from its keys."""
        return self.model_dump(mode="json", include=self.model_fields_set)

    def command(self) -> str:
        """The shell command that gives this config."""
        return shlex.join(["scorepipe", "restore", *to_arguments(self.recorded())])

    def result_settings(self) -> dict[str, Any]:
        """The settings that affect results. Unused ones are left out, so that older outputs still match."""
        always, if_set = (
            {"solver", "operator", "noise", "samples", "format", "seed"},
            {"strength", "repair", "unsure", "keep_grain", "names", "compression", "label"},
        )
        settings = self.model_dump(mode="json", include=always) | ({"masks": True} if self.masks else {})
        if self.enlarge > 1 and (operator := self.whole_operator()):
            settings["operator"] = operator.model_dump(mode="json")
        settings |= self.model_dump(mode="json", include={"keep_draws", "interval"}, exclude_defaults=True)
        # Without its defaults, an estimator would lose its kind.
        settings |= self.model_dump(mode="json", include={"estimators"}) if self.estimators else {}
        return settings | self.model_dump(mode="json", include=if_set, exclude_defaults=True)
