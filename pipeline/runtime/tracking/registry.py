"""Resolving `model` to a pinned prior. MLflow is slow to import, so only `models:` and `runs:` names import it."""

from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.data.storage.location import Location
from pipeline.errors import Refused
from pipeline.networks.checkpoints.diffusers_weights import holds_ema
from pipeline.networks.checkpoints.hub import check_file_size
from pipeline.networks.loading import FIRST_PHOTO, PHOTO, load_first_edition, load_prior
from pipeline.networks.prior import CARD, WEIGHTS, Prior
from pipeline.runtime.console import log, without_secrets


@dataclass(frozen=True)
class Pinned:
    """A prior, and a name for it that no alias can move."""

    prior: Prior
    uri: str
    digest: str

    @property
    def label(self) -> str:
        """What results record. A registered version cannot change; a folder or a repository can."""
        return self.uri if self.uri.startswith(("models:/", "runs:/")) else f"{self.uri}#{self.digest[:16]}"


def resolve(model: str) -> str:
    """An alias as its version, and a folder as its absolute path."""
    if model.startswith("models:"):
        from pipeline.runtime.tracking.mlflow_models import find_version

        return "models:/{}/{}".format(*find_version(model)[:2])
    if model.startswith(("runs:", "hf://")):
        return model
    if model.lower().startswith("builtin:"):
        return model.lower()
    return str(Location.parse(model, "model"))


def pin(model: str) -> Pinned:
    """Load the prior, and resolve its name."""
    if model.startswith(("models:", "runs:")):
        from pipeline.runtime.tracking.mlflow_models import download_prior

        uri, prior = download_prior(model)
    elif "://" in model and not model.startswith("hf://"):
        uri, prior = without_secrets(model), _from_storage(Location.parse(model, "model"))
    else:
        uri, prior = resolve(model), load_prior(model)
        # An exported prior keeps its provenance, but nothing was chosen in loading it.
        if (taken := prior.card.provenance).get("source") == model and "weights" in taken:
            kind = "EMA weights" if holds_ema(str(taken["weights"])) else "weights"
            log(f"{model} stands for the {kind} {taken['weights']}, with the scheduler {taken['scheduler']}.")
    return Pinned(prior, uri, prior.digest())


def earlier_editions(pinned: Pinned | None) -> Iterator[Pinned]:
    """The weights that a built-in prior's name, or a diffusers folder, stood for in earlier releases, newest first."""
    if pinned and pinned.uri == PHOTO:
        yield pin(FIRST_PHOTO)
    elif pinned and "weights" in pinned.prior.card.provenance and (first := load_first_edition(pinned.uri)):
        uri, prior = first
        if (digest := prior.digest()) != pinned.digest:
            yield Pinned(prior, uri, digest)


def _from_storage(source: Location) -> Prior:
    for name in (CARD, WEIGHTS):
        if not (source / name).is_file():
            raise Refused(f"model {source} has no {name}. Give a folder that `scorepipe export` wrote.")
        check_file_size(name, source.filesystem.get_file_info((source / name).path).size)
    return Prior.from_files({name: (source / name).read() for name in (CARD, WEIGHTS)}, str(source))
