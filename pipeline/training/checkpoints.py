"""A run's folder of checkpoints. docs/formats.md describes it."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.data.results.manifest import Damaged, first_difference, read_json, write_json
from pipeline.data.storage.location import Location
from pipeline.errors import Refused
from pipeline.networks.prior import CARD, WEIGHTS
from pipeline.runtime.console import log

RUN = "run.json"
CHECKPOINT = "checkpoint.json"
STATE = "state.safetensors"
KEPT = 3
_IMPLIED = {"optimiser": "adam"}
"""The values that a run has if its record lacks these settings."""


@dataclass(frozen=True)
class Checkpoints:
    folder: Location

    def _at(self, step: int) -> Location:
        return self.folder / f"step-{step}"

    def _begun(self) -> list[int]:
        found = (re.fullmatch(r"step-(\d+)", child.name) for child in self.folder.children())
        return sorted(int(each[1]) for each in found if each)

    def steps(self) -> list[int]:
        """The steps whose checkpoints were written to the end, in rising order."""
        return [step for step in self._begun() if (self._at(step) / CHECKPOINT).exists()]

    def settings(self) -> dict[str, Any]:
        """The settings that the run's checkpoints were made with, or none if it has no checkpoint."""
        return (
            _IMPLIED | read_json(self.folder / RUN)["settings"] if (self.folder / RUN).exists() and self.steps() else {}
        )

    def earlier_run(self, settings: Mapping[str, Any]) -> str | None:
        """The id of the MLflow run that these checkpoints belong to. Those of other settings are refused."""
        if not (self.folder / RUN).exists():
            if self.steps():
                raise Refused(f"{self.folder} has checkpoints but no {RUN}. Restore it, or choose another run.")
            return None
        record = read_json(self.folder / RUN)
        difference = first_difference(_IMPLIED | record["settings"], settings)
        if difference and self.steps():
            raise Refused(f"run {self.folder.name} was started with other settings: {difference}. Choose another run.")
        return None if difference else record["mlflow_run"]

    def is_sectioned(self) -> bool:
        """Whether the run shuffles a large dataset in sections. One with checkpoints keeps the order that it had."""
        return not self.steps() or read_json(self.folder / RUN).get("sectioned", False)

    def record_run(self, settings: Mapping[str, Any], run_id: str) -> None:
        write_json(self.folder / RUN, {"settings": settings, "mlflow_run": run_id, "sectioned": self.is_sectioned()})

    def last_whole(self, steps: int) -> int:
        """The step that a run of this length goes on from, or 0. Damaged checkpoints after it are given up."""
        written, damaged = self.steps(), dict[int, Damaged]()
        if max(written, default=0) > steps:
            raise Refused(
                f"steps is {steps}, but the run {self.folder.name} has had {written[-1]}. "
                "Raise it, or choose another run."
            )
        for step in reversed(written):
            try:
                self.read(step, (WEIGHTS, CARD) if step == steps else (WEIGHTS, CARD, STATE))
            except Damaged as error:
                damaged[step] = error
                continue
            for later, fault in damaged.items():
                log(f"{fault.file} is truncated or damaged. Going back to the checkpoint of step {step:,}.")
                (self._at(later) / CHECKPOINT).remove()
            return step
        for fault in damaged.values():
            raise Refused(
                f"{fault.file} is truncated or damaged, and no earlier checkpoint is whole. "
                f"Restore it, or delete {self.folder} to start over."
            )
        return 0

    def save(self, step: int, files: Mapping[str, bytes]) -> None:
        """The list of checksums comes last, and a folder without it is no checkpoint."""
        for name, content in files.items():
            (self._at(step) / name).write(content)
        checksums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        write_json(self._at(step) / CHECKPOINT, {"step": step, "sha256": checksums})

    def read(self, step: int, names: tuple[str, ...] = (WEIGHTS, CARD, STATE)) -> dict[str, bytes]:
        folder = self._at(step)
        checksums = read_json(folder / CHECKPOINT).get("sha256", {})
        files = {name: (folder / name).read() if (folder / name).exists() else b"" for name in names}
        for name, content in files.items():
            if hashlib.sha256(content).hexdigest() != checksums.get(name):
                raise Damaged(folder / name)
        return files

    def thin_out(self) -> None:
        """Of all but the last few, keep only the prior."""
        for step in self.steps()[:-KEPT]:
            (self._at(step) / STATE).discard()

    def prune(self, logged: int) -> None:
        """Remove all but the last few. Their priors, up to the step `logged`, are safe in MLflow."""
        kept = [step for step in self.steps() if step <= logged][-KEPT:]
        for step in self._begun():
            if step < logged and step not in kept:
                (self._at(step) / CHECKPOINT).discard()
                self._at(step).remove()
