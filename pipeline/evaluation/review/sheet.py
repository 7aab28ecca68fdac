"""Writing the review page, and the index of files that it loads."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from itertools import islice
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

import jinja2

from pipeline.data.results.manifest import IMAGES, REVIEW
from pipeline.data.storage.location import Location, printable
from pipeline.evaluation.report.render import csp_hash
from pipeline.evaluation.review.previews import PICTURES, preview_key

INDEX = "review/index"
CHUNK_FILES, PART_CHUNKS = 10_000, 50
"""The index has so many files in each script, and the page holds so many scripts at a time."""
_STYLES = ("controls", "grid", "viewer")
_SCRIPTS = ("dom", "files", "marks", "saving", "redo", "query", "grid", "pictures", "stage", "viewer", "review")
"""Browsers load no modules from disk, so these are joined into one script."""


class Entry(NamedTuple):
    """One file of the archive. `changed` and `noise` are in levels of 255."""

    id: str
    status: Literal["ok", "failed"]
    error: str | None
    copy: str | None
    """Its path below the output."""
    original: str | None
    """Its path below the folder of originals, if a browser can open it."""
    changed: float | None
    flags: tuple[str, ...]
    repairs: tuple[str, ...]
    left_out: tuple[str, ...]
    """What the copy could not carry."""
    noise: float | None
    size: tuple[int, int] | None
    """The copy's width and height."""
    pages: int
    sha256: str | None
    """Of the copy."""
    overrides: Mapping[str, str]
    """The correction in force."""
    previews: Mapping[str, Any] | None
    """The description that `previews` gave. Without one, the page shows the copy and the original themselves."""
    account: str = ""
    """What was found and done, in sentences."""


def write_sheet(output: Location, entries: Iterable[Entry], originals: str | None, command: str) -> None:
    """`entries` are sorted by id, and read once. `originals` is the path from the output to the input's folder, and
    `command` the one that applies a saved overrides.csv.

    Scripts are named for their content and the page is written last, so a crash leaves the earlier page whole.
    """
    index, remaining, chunks = output / INDEX, iter(entries), []
    present = {file.name for file in index.children()}
    while chunk := list(islice(remaining, CHUNK_FILES)):
        script = _index_script(chunk)
        name = hashlib.sha256(script).hexdigest()[:20] + ".js"
        if name not in present or (index / name).read() != script:
            (index / name).write(script)
        chunks.append({"name": name, "files": len(chunk), "first": printable(chunk[0].id)})
    sheet = {
        "parts": [chunks[start : start + PART_CHUNKS] for start in range(0, len(chunks), PART_CHUNKS)],
        "folders": {"index": INDEX, "pictures": PICTURES, "copies": IMAGES, "originals": originals and _url(originals)},
        "command": printable(command),
    }
    (output / REVIEW).write(_page(printable(output.name), sheet).encode())
    for name in present - {each["name"] for each in chunks}:
        (index / name).discard()


def _index_script(entries: Sequence[Entry]) -> bytes:
    """What many files have in common is listed once, and each refers to it by number. `page/files.js` reads this."""
    traits: dict[tuple[Any, ...], int] = {}
    rows = []
    for entry in entries:
        file_id, shown = printable(entry.id), entry.previews or {}
        flags = ("failed", *entry.flags) if entry.status == "failed" else entry.flags
        lists = (flags, entry.repairs, entry.left_out, entry.overrides.items(), shown.get("full", ()))
        own = (*map(tuple, lists), "mask" in shown, shown.get("gain", 1), entry.pages, entry.account)
        rows.append(
            [
                file_id,
                traits.setdefault(own, len(traits)),
                _rounded(entry.changed),
                _rounded(entry.noise),
                entry.sha256 and entry.sha256[:10],
                # The usual paths follow from the id, and are given as the ending that they add to it.
                entry.copy and _path(entry.copy, f"{IMAGES}/{file_id}"),
                entry.original and _path(entry.original, file_id),
                *(entry.size or (None, None)),
                entry.error and printable(entry.error),
                *((preview_key(entry.id), *shown["frame"], *shown["original"]) if shown else ()),
            ]
        )
    # A browser parses JSON in a string much faster than the same as a literal.
    return f"addFiles({json.dumps(json.dumps([list(traits), rows], separators=(',', ':')))})\n".encode()


def _path(path: str, usual: str) -> str:
    """Either what follows `usual`, or a whole URL, which is told from that by its ./ at the start."""
    ending = path.removeprefix(usual)
    return _url(ending) if path.startswith(usual) and "/" not in ending else "./" + _url(path)


def _url(path: str) -> str:
    return path and quote(path, errors="surrogateescape")


def _rounded(level: float | None) -> float | None:
    """To significant digits, so that the smallest change is still not 0. JSON has no NaN or infinity."""
    return float(f"{level:.4g}") if level is not None and abs(level) < float("inf") else None


def _page(title: str, sheet: Mapping[str, Any]) -> str:
    def source(name: str) -> str:
        return files(__package__).joinpath("page", name).read_text("utf-8")

    script = "\n".join(['"use strict";', *(source(f"{name}.js") for name in _SCRIPTS)])
    style = "\n".join(source(f"{name}.css") for name in _STYLES)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["digest"] = csp_hash
    template = environment.from_string(source("review.html.jinja"))
    return template.render(title=title, sheet=sheet, script=script, style=style)
