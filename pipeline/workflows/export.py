"""Write a prior to a folder."""

from dataclasses import dataclass

from pydantic import Field

from pipeline.errors import Refused
from pipeline.networks.prior import CARD, WEIGHTS
from pipeline.runtime.console import quiet
from pipeline.runtime.places import persistent_path
from pipeline.runtime.plugins import import_plugins
from pipeline.runtime.tracking import registry
from pipeline.workflows.common.config import MODEL, Config, PathOrUri, Summary


class ExportConfig(Config):
    model: PathOrUri = Field(description=MODEL)
    output: PathOrUri = Field(description=f"The folder for {CARD} and {WEIGHTS}.")
    plugins: tuple[str, ...] = Field((), description="Modules to import, such as that of your own network.")


@dataclass(frozen=True, kw_only=True)
class ExportSummary(Summary):
    model: str
    output: str
    digest: str

    def _lines(self) -> list[str]:
        return [f"Exported {self.model}.", f"Use it as model={self.output}"]


def export(config: ExportConfig) -> ExportSummary:
    """Write any prior to a folder, which then works as `model` without MLflow."""
    with quiet(config.verbose):
        import_plugins(config.plugins)
        folder = persistent_path(config.output, "output")
        model = registry.pin(config.model)
        files = model.prior.files()
        there = [name for name in files if (folder / name).exists()]
        if any((folder / name).read() != files[name] for name in there):
            raise Refused(f"output {folder} already holds another prior. Choose another output.")
        for name, content in files.items():
            if name not in there:
                (folder / name).write(content)
    return ExportSummary(model=model.uri, output=str(folder), digest=model.digest)
