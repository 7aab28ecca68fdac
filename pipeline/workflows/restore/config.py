"""The keys of `restore`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from pipeline.inverse.noise import AnyNoise
from pipeline.inverse.operators import AnyOperator
from pipeline.inverse.solvers import AnySolver, Auto
from pipeline.inverse.tiling import LEAST_SIDE
from pipeline.networks.loading import PHOTO
from pipeline.workflows.common.config import MODEL, BatchConfig, PathOrUri
from pipeline.workflows.common.operator_files import KERNEL


def _spelt(name: Any) -> Any:
    name = name.strip().lower().removeprefix(".") if isinstance(name, str) else name
    return "jpeg" if name == "jpg" else "tiff" if name == "tif" else name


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
    masks: PathOrUri | None = Field(
        None, description="A folder that mirrors the archive, white where an image is damaged."
    )
    kernel: PathOrUri | None = Field(None, description=f"{KERNEL} It serves a whole archive.")
    samples: int = Field(
        1, ge=1, le=10_000, description="Draws for each row. With several, the result is their mean, with a spread map."
    )
    format: Annotated[Literal["png", "tiff", "jpeg", "tensor"], BeforeValidator(_spelt)] = Field(
        "png", description="Of an archive's files: png, tiff or jpeg. For measurements: png, or tensor for floats."
    )
    batch_size: PositiveInt | Literal["auto"] = Field("auto", description="Rows that a worker solves at once.")
    tile: int | None = Field(
        None, ge=LEAST_SIDE, description="The longest side that the network takes at once. By default, the prior says."
    )
    limit: PositiveInt | None = Field(
        None, description="Only the first so many rows, and an estimate for the rest. A later run goes on from there."
    )

    def result_settings(self) -> dict[str, Any]:
        """The settings that affect results. Unused ones are left out, so that older outputs still match."""
        keys = {"solver", "operator", "noise", "samples", "format", "seed"}
        used = {"strength": self.strength if self.strength != 1 else None, "masks": True if self.masks else None}
        return self.model_dump(mode="json", include=keys) | {
            key: value for key, value in used.items() if value is not None
        }
