"""The ids that `verify` has found fault with, and that `restore` has not done again since."""

from pipeline.data.results.manifest import SUSPECTS, read_json, write_json
from pipeline.data.storage.location import Location


def read_suspects(output: Location) -> set[str]:
    file = output / SUSPECTS
    return set(read_json(file)["ids"]) if file.exists() else set()


def write_suspects(output: Location, ids: set[str]) -> None:
    if not ids:
        (output / SUSPECTS).discard()
    elif ids != read_suspects(output):
        write_json(output / SUSPECTS, {"ids": sorted(ids)})
