"""Train, degrade and restore, small, on photographs that come with scikit-image."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files

from pydantic import Field

from pipeline.data.images.codec import decode, encode_png
from pipeline.data.images.transforms import fit
from pipeline.data.results.manifest import REPORT, SUMMARY, read_json
from pipeline.data.storage.location import Location
from pipeline.errors import Refused
from pipeline.inverse.noise import Gaussian
from pipeline.inverse.operators import Blur, Downsample, Identity, RandomMask
from pipeline.runtime.console import duration, log
from pipeline.runtime.places import persistent_path
from pipeline.workflows.common.config import PathOrUri, RayConfig, Summary, started
from pipeline.workflows.degrade import DegradeConfig, degrade
from pipeline.workflows.restore.job import RestoreConfig, restore
from pipeline.workflows.train.config import TrainConfig
from pipeline.workflows.train.job import train

TRAINING = (
    "brick.png",
    "camera.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "motorcycle_left.png",
    "motorcycle_right.png",
    "retina.jpg",
    "rocket.jpg",
)
HELD_OUT = ("astronaut.png", "chelsea.png", "coffee.png")
TRAINING_SIDE, HELD_OUT_SIDE = 256, 192
TASKS = {
    "denoise": (Identity(), Gaussian(sigma=0.1)),
    "deblur": (Blur(sigma=1.5), Gaussian(sigma=0.02)),
    "upscale": (Downsample(factor=2), Gaussian(sigma=0.05)),
    "inpaint": (RandomMask(), Gaussian(sigma=0.02)),
}


class DemoConfig(RayConfig):
    output: PathOrUri = Field("scorepipe-demo", description="The folder for the photographs, measurements and results.")
    steps: int = Field(500, ge=1, le=10**6, description="Training steps. More give a better prior.")


@dataclass(frozen=True, kw_only=True)
class DemoSummary(Summary):
    psnr: Mapping[str, tuple[float, float]]
    """For each task, the mean of the measurements and of the results, in dB."""
    model: str
    report: str
    seconds: float

    def _lines(self) -> list[str]:
        return [
            f"\nThe demo took {duration(self.seconds)}. Mean PSNR in dB, on photographs that it did not train on:",
            f"  {'':<8}{'measurement':>12}{'result':>8}",
            *(f"  {task:<8}{before:>12.1f}{after:>8.1f}" for task, (before, after) in self.psnr.items()),
            f"Model:  {self.model}",
            f"Report: {self.report}",
        ]


def demo(config: DemoConfig) -> DemoSummary:
    """Train a small prior, damage three photographs in four ways, and restore them."""
    began, folder = time.monotonic(), persistent_path(config.output, "output")
    common = config.model_dump(include=set(RayConfig.model_fields))

    alone = config.model_dump(include={"seed", "verbose"})

    def place(name: str) -> str:
        """A place below the output, built from the text that was typed, so that a URI keeps its options."""
        path, mark, options = config.output.partition("?") if folder.scheme else (config.output, "", "")
        return f"{path.rstrip('/')}/{name}{mark}{options}"

    with started(config) as cluster:
        config.plan(cluster)
        cluster.start({}, {"output": folder}, config.plugins)
        _write_photographs(folder / "photographs")
        log("1. Train a prior on patches of eight photographs.")
        prior = train(
            TrainConfig(
                input=place("photographs/training"),
                name="demo",
                size=22,
                patches=True,
                steps=config.steps,
                batch_size=32,
                checkpoints=place("checkpoints"),
                **common,
            )
        )
        log("2. Damage three others, in four ways.")
        for task, (operator, noise) in TASKS.items():
            clean, damaged = place(f"photographs/{task}"), place(f"measurements/{task}")
            degrade(
                DegradeConfig(input=clean, output=damaged, operator=operator, noise=noise, engine="inline", **alone)
            )
        log("3. Restore them all, in one job.")
        restored = restore(
            RestoreConfig(input=place("measurements"), output=place("restored"), model=prior.model, **common)
        )
    groups = read_json(folder / "restored" / SUMMARY)["groups"]
    by_kind = {group["name"].split()[0].rstrip(";"): group["values"] for group in groups}
    means = {task: by_kind.get(operator.stored().kind) for task, (operator, _) in TASKS.items()}
    return DemoSummary(
        psnr={task: (each["measurement_psnr"], each["psnr"]) for task, each in means.items() if each},
        model=prior.model,
        report=str(folder / "restored" / REPORT),
        seconds=time.monotonic() - began,
        failed=restored.failed,
        failures=restored.failures,
        too_many_failed=restored.too_many_failed,
    )


def _write_photographs(folder: Location) -> None:
    """Each task gets its own copies of the held-out ones, since a measurement's id is its file's name."""

    def photograph(name: str, side: int) -> bytes:
        return encode_png(fit(decode((files("skimage") / "data" / name).read_bytes()), side))

    wanted = {f"training/{name.partition('.')[0]}.png": photograph(name, TRAINING_SIDE) for name in TRAINING}
    held_out = {name: photograph(name, HELD_OUT_SIDE) for name in HELD_OUT}
    wanted |= {f"{task}/{task}-{name}": content for task in TASKS for name, content in held_out.items()}
    for name, content in wanted.items():
        if (folder / name).exists() and (folder / name).read() != content:
            raise Refused(f"output already holds {folder / name}, which is not the demo's. Choose another output.")
    for name, content in wanted.items():
        if not (folder / name).exists():
            (folder / name).write(content)
