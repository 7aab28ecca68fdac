"""The live files of a Delta Lake table, from its log. The format is that of PROTOCOL.md in delta-io/delta."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import pyarrow as pa

from pipeline.data.storage.location import Location
from pipeline.data.storage.parquet import open_parquet, read_batches
from pipeline.data.storage.prefetch import prefetched
from pipeline.errors import Refused

LOG = "_delta_log"
EXPORT = "Write its rows to plain Parquet in another folder, with the engine that made it, and give that."
FILES_AT_ONCE = 16

_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10})|\.[0-9a-f-]{36})?\.(?:parquet|json)")
_CHECKPOINT_COLUMNS = ["add.path", "add.partitionValues", "add.deletionVector", "metaData", "protocol", "sidecar"]
# Tables often allow deletion vectors and column mapping without using them, so those are refused only where in use.
_FEATURES = frozenset(
    {"columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"}
    | {"typeWidening", "typeWidening-preview", "variantType", "variantType-preview"}
)
_TYPES = {
    **dict.fromkeys(("byte", "short", "integer", "long"), pa.int64()),
    **dict.fromkeys(("float", "double"), pa.float64()),
    "boolean": pa.bool_(),
    "date": pa.date32(),
}

Action = dict[str, Any]


class Snapshot(NamedTuple):
    files: dict[str, dict[str, str | None]]
    """The partition values of each live file, as text, by its path below the table."""
    types: dict[str, pa.DataType]
    """Of the partition columns."""


def read_snapshot(table: Location) -> Snapshot:
    """The latest version. A table whose rows are not simply those of its live files is refused."""
    try:
        return _replay(table)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, FileNotFoundError) as error:
        raise _damaged(table, f"{type(error).__name__}: {error!s:.200}") from error


def _damaged(table: Location, cause: str) -> Refused:
    return Refused(f"{table} is a Delta table whose log cannot be read ({cause}). Restore {LOG} from a copy.")


def _unsupported(table: Location, feature: str) -> Refused:
    return Refused(f"{table} is a Delta table with {feature}, so it cannot be read here. {EXPORT}")


def _replay(table: Location) -> Snapshot:
    live: dict[str, Action] = {}
    latest: dict[str, Action] = {}
    for actions in prefetched(table, lambda file: list(_actions(table, file)), _log_files(table), FILES_AT_ONCE):
        # A commit's actions have no order, and it may remove a path and add it again with a deletion vector.
        for action in (each for each in actions if "remove" in each):
            live.pop(_path(table, action["remove"]["path"]), None)
        for action in actions:
            if add := action.get("add"):
                live[_path(table, add["path"])] = add
            latest |= {kind: action[kind] for kind in ("protocol", "metaData") if kind in action}
    metadata = latest["metaData"]
    _check_features(table, latest["protocol"], metadata)
    if any(add["deleted"] for add in live.values()):
        raise _unsupported(table, "rows that deletion vectors hide")
    if any(path.startswith(("/", "../")) for path in live):
        raise _unsupported(table, "files outside its folder, as a shallow clone has")
    declared = {each["name"]: str(each["type"]) for each in json.loads(metadata["schemaString"])["fields"]}
    types = {name: _TYPES.get(declared[name], pa.string()) for name in metadata["partitionColumns"]}
    # An empty partition value means null, whatever the type.
    files = {path: {name: add["values"].get(name) or None for name in types} for path, add in live.items()}
    for name, kind in types.items():  # A value that is not of its type raises here, and not in a worker.
        pa.array([values[name] for values in files.values()], pa.string()).cast(kind)
    return Snapshot(files, types)


def _log_files(table: Location) -> list[Location]:
    """The parts of the last whole checkpoint, and the commits after it."""
    commits: dict[int, Location] = {}
    parts: dict[tuple[int, int, str], list[Location]] = defaultdict(list)
    for file in (table / LOG).children():
        if found := _COMMIT.fullmatch(file.name):
            commits[int(found[1])] = file
        elif found := _CHECKPOINT.fullmatch(file.name):
            parts[int(found[1]), int(found[2] or 1), "" if found[2] else file.name].append(file)
    whole = {version: files for (version, count, _), files in parts.items() if len(files) == count}
    start, last = max(whole, default=-1), max([0, *commits, *(version for version, _, _ in parts)])
    if missing := next((f"{each:020d}.json" for each in range(start + 1, last + 1) if each not in commits), None):
        raise _damaged(table, f"{missing} is missing")
    return whole.get(start, []) + [commits[each] for each in range(start + 1, last + 1)]


def _actions(table: Location, file: Location) -> Iterator[Action]:
    """Those of one commit or checkpoint, without the statistics, which are most of a log."""
    is_commit = _COMMIT.fullmatch(file.name)
    for action in _records(file):
        if add := action.get("add"):
            values, deleted = dict(add.get("partitionValues") or ()), bool(add.get("deletionVector"))
            yield {"add": {"path": add["path"], "values": values, "deleted": deleted}}
        elif sidecar := action.get("sidecar"):
            yield from _actions(table, table / LOG / "_sidecars" / posixpath.basename(unquote(sidecar["path"])))
        else:
            kinds = ("protocol", "metaData", "remove") if is_commit else ("protocol", "metaData")
            yield {kind: action[kind] for kind in kinds if action.get(kind)}


def _records(file: Location) -> Iterator[Action]:
    if file.name.endswith(".json"):
        if not (lines := [line for line in file.read().splitlines() if line.strip()]):
            raise ValueError(f"{file.name} is empty")
        yield from map(json.loads, lines)
        return
    with open_parquet(file) as reader:
        columns = [each for each in _CHECKPOINT_COLUMNS if each.partition(".")[0] in reader.schema_arrow.names]
    for batch in read_batches(file, None, columns, most=8192):
        yield from batch.to_pylist()


def _path(table: Location, uri: str) -> str:
    """A file's path below the table. If it lies elsewhere, the result starts with / or ../."""
    if not re.match(r"/|[a-z][a-z0-9+.-]*:/", uri):
        return posixpath.normpath(unquote(uri))
    parts = urlsplit(uri)
    path = unquote(parts.netloc + parts.path)
    return path.removeprefix(f"{table.path}/") if path.startswith(f"{table.path}/") else f"/{path}"


def _check_features(table: Location, protocol: Action, metadata: Action) -> None:
    if protocol["minReaderVersion"] > 3:
        raise _unsupported(table, f"reader version {protocol['minReaderVersion']}")
    for feature in sorted(set(protocol.get("readerFeatures") or ()) - _FEATURES):
        raise _unsupported(table, f"the feature {feature:.80}")
    if dict(metadata.get("configuration") or ()).get("delta.columnMapping.mode", "none").lower() != "none":
        raise _unsupported(table, "column mapping")
