"""A registered model's versions, and its aliases. Each change can be interrupted, and is finished by repeating it."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from pipeline.runtime.tracking.runs import Run, may_be_missing

CHAMPION, PREVIOUS = "champion", "previous"
_REPLACED = "scorepipe.replaced"


class Version(NamedTuple):
    name: str
    number: int
    run_id: str
    tags: Mapping[str, str]

    @property
    def uri(self) -> str:
        return f"models:/{self.name}/{self.number}"


def all_versions(client: MlflowClient, name: str) -> list[Version]:
    """Oldest first."""
    found, token = [], None
    while True:
        page = client.search_model_versions(f"name = '{name}'", max_results=1000, page_token=token)
        found += [Version(name, int(each.version), each.run_id, each.tags) for each in page]
        if not (token := page.token):
            return sorted(found, key=lambda version: version.number)


def champion_of(client: MlflowClient, name: str) -> int | None:
    with may_be_missing():
        number = client.get_registered_model(name).aliases.get(CHAMPION)
        return None if number is None else int(number)
    return None


def version_of(run: Run, name: str, folder: str, tags: Mapping[str, str] = {}) -> int:
    """The number of the version that this checkpoint is. It is made if there is none."""
    client, source = run.client, f"{run.artifact_uri}/{folder}"

    def numbers() -> list[int]:
        found = client.search_model_versions(f"run_id = '{run.id}'")
        return sorted(int(each.version) for each in found if (each.name, each.source) == (name, source))

    if earlier := numbers():
        return earlier[0]
    if not client.search_registered_models(f"name = '{name}'"):
        # Two first jobs may race to create it. Any other fault shows in the next call.
        with suppress(MlflowException):
            client.create_registered_model(name)
    client.create_model_version(name, source, run.id, tags=dict(tags))
    # MLflow's client repeats a request whose answer was lost.
    first, *repeats = numbers()
    for number in repeats:
        client.delete_model_version(name, str(number))
    return first


def register(run: Run, name: str, folder: str, tags: Mapping[str, str]) -> tuple[str, bool]:
    """The version's URI, and whether it is the champion. It becomes that if the name has none."""
    number = version_of(run, name, folder, tags)
    champion = champion_of(run.client, name)
    if champion is None:
        set_champion(run.client, name, number)
    return f"models:/{name}/{number}", champion in (None, number)


def record_scores(run: Run, model: str, found: Mapping[str, float | str]) -> None:
    """Tie an evaluation to the version that it scored, in both directions. Its tags replace an earlier one's."""
    run.client.set_tag(run.id, "scorepipe.model", model)
    if model.startswith("models:/"):
        name, number = model.removeprefix("models:/").rsplit("/", 1)
        for key in [key for key in run.client.get_model_version(name, number).tags if key.startswith("evaluate.")]:
            run.client.delete_model_version_tag(name, number, key)
        for key, value in {**found, "run_id": run.id}.items():
            run.client.set_model_version_tag(name, number, f"evaluate.{key}", str(value))


def set_champion(client: MlflowClient, name: str, number: int) -> int | None:
    """Make this version the champion, and the one that it replaces `previous`. Gives that one's number."""
    champion = champion_of(client, name)
    if champion != number:
        # Two aliases cannot move at once, so the old champion is noted first.
        if champion is not None:
            client.set_model_version_tag(name, str(number), _REPLACED, str(champion))
        client.set_registered_model_alias(name, CHAMPION, str(number))
    replaced = client.get_model_version(name, str(number)).tags.get(_REPLACED)
    if replaced is not None:
        with may_be_missing():
            client.set_registered_model_alias(name, PREVIOUS, replaced)
    return None if replaced is None else int(replaced)
