"""Move the alias `champion` by hand."""

from dataclasses import dataclass

from pydantic import Field

from pipeline.errors import Refused
from pipeline.runtime.console import quiet
from pipeline.runtime.plugins import import_plugins
from pipeline.runtime.tracking import registry, versions
from pipeline.runtime.tracking.runs import Run, Tracking
from pipeline.workflows.common.config import Config, PathOrUri, Summary


class PromoteConfig(Config):
    model: PathOrUri = Field(description="models:/name/3, models:/name@previous, or a checkpoint: runs:/RUN/step-N.")
    plugins: tuple[str, ...] = Field((), description="Modules to import, such as that of your own network.")


@dataclass(frozen=True, kw_only=True)
class PromoteSummary(Summary):
    model: str
    """The champion, as models:/name/3."""
    previous: str | None
    moved: bool

    def _lines(self) -> list[str]:
        name = self.model.rpartition("/")[0]
        lines = [f"{name}@{versions.CHAMPION} {'is now' if self.moved else 'was already'} {self.model}."]
        if self.previous:
            lines.append(f"To go back to {self.previous}: scorepipe promote model={name}@{versions.PREVIOUS}")
        return lines


def promote(config: PromoteConfig) -> PromoteSummary:
    """Make a registered version, or a checkpoint, the champion of its name."""
    if not config.model.startswith(("models:", "runs:")):
        raise Refused(
            f"model is {config.recorded().model}, which is not in MLflow. Give models:/NAME/VERSION, "
            "models:/NAME@previous or runs:/RUN/step-N."
        )
    with quiet(config.verbose):
        import_plugins(config.plugins)
        # Loading it shows that it is whole.
        scheme, owner, last = registry.pin(config.model).uri.split("/")
        with Tracking().reaching() as client:
            if scheme == "runs:":
                found = client.get_run(owner)
                name = found.data.tags.get("latest.name") or found.data.params.get("name")
                if not name:
                    raise Refused(f"model {config.model} is not from `scorepipe train`. Register it in MLflow first.")
                before = versions.champion_of(client, name)
                number = versions.version_of(Run(client, owner, found.info.artifact_uri), name, last)
            else:
                name, number, before = owner, int(last), versions.champion_of(client, owner)
            previous = versions.set_champion(client, name, number)
    return PromoteSummary(
        model=f"models:/{name}/{number}",
        previous=None if previous is None else f"models:/{name}/{previous}",
        moved=before != number,
    )
