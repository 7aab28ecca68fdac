"""Output folders: which job and settings they belong to."""

import json
from collections.abc import Mapping
from typing import Any

from pipeline.data.results.schemas import FORMAT_VERSION
from pipeline.data.storage.location import Location
from pipeline.data.storage.parquet import is_parquet
from pipeline.errors import Refused
from pipeline.settings import flatten

MANIFEST = "_scorepipe.json"
SUMMARY = "summary.json"
REPORT = "report.html"
RESULTS = "results"
IMAGES = "images"
REPLACED = "replaced"
FILES, CHECKSUMS, REVIEW, VERIFICATION = "files.csv", "SHA256SUMS", "review.html", "verification.csv"
OVERRIDES, STAMPS, SUSPECTS = "_overrides.json", "_stamps.bin", "_suspects.json"


class Damaged(Refused):
    def __init__(self, file: Location) -> None:
        super().__init__(file)
        self.file = file

    def __str__(self) -> str:
        return f"{self.file} is truncated or damaged. Restore it from a copy, or use another folder."


def write_json(file: Location, content: Mapping[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, ensure_ascii=False, allow_nan=False)
    file.write(text.encode() + b"\n")


def read_json(file: Location) -> dict[str, Any]:
    try:
        content = json.loads(file.read())
        version = content["format_version"]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise Damaged(file) from error
    if version != FORMAT_VERSION:
        raise Refused(f"{file} has format version {version}, but {FORMAT_VERSION} is read here. Upgrade scorepipe.")
    return content


def read_manifest(output: Location, job: str) -> dict[str, Any] | None:
    """What an earlier run of this job left, if one did. A folder whose files we would overwrite is refused."""
    if output.is_file():
        raise Refused(f"output {output} is a file. Give a folder.")
    if not (output / MANIFEST).exists():
        for child in output.children():
            if child.name in (SUMMARY, REPORT) or is_parquet(child.name) or _has_results(child):
                raise Refused(f"output {output} already holds {child.name}, which is not ours. Choose another output.")
        return None
    manifest = read_json(output / MANIFEST)
    if manifest["job"] != job:
        raise Refused(f"output {output} belongs to `scorepipe {manifest['job']}`. Choose another output.")
    return manifest


def _has_results(folder: Location) -> bool:
    return folder.name == RESULTS and (folder.is_file() or bool(folder.children()))


def first_difference(before: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """The first setting that differs, in words."""
    before, now = flatten(before), flatten(json.loads(json.dumps(now)))
    for key in sorted(before.keys() | now.keys(), key=lambda key: (not key.endswith("kind"), key)):
        if before.get(key) != now.get(key):
            return f"{key} was {json.dumps(before.get(key)):.80}, and is now {json.dumps(now.get(key)):.80}"
    return None
