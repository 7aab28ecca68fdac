"""Files, folders and patterns by which a person names parts of an archive."""

import fnmatch
import glob
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from pipeline.data.datasets.mask_names import folded
from pipeline.data.storage.location import Location
from pipeline.errors import Refused

MAX_PATTERNS = 1000
"""Each is tried on every file."""


class Selection(NamedTuple):
    kind: Literal["file", "folder", "pattern"]
    path: str
    """A file or a folder is spelt as the archive spells it. The archive itself is the folder with an empty path."""


def _folders(scan_id: str) -> Iterator[str]:
    while scan_id:
        scan_id = scan_id.rpartition("/")[0]
        yield scan_id


def _regex(pattern: str) -> str:
    """It matches a file by its own path, or by a folder's."""
    return "|".join(fnmatch.translate(folded(each)) for each in (pattern, pattern + "/*"))


def with_literal_brackets(pattern: str) -> str:
    """Folders have brackets in their names more often than patterns have sets, so this reading is tried first."""
    return pattern.replace("[", "[[]")


def spellings(typed: str, root: Location) -> list[str]:
    """What a typed path may stand for, the most literal first."""
    plain = typed.strip().removeprefix("'")
    paths = (each.removeprefix(f"{root}/") for each in (typed, typed.strip(), plain, plain.replace("\\", "/")))
    return list(
        dict.fromkeys("" if each in (".", str(root)) else each.removeprefix("./").rstrip("/") for each in paths)
    )


def select(typed: Iterable[str], ids: Iterable[str], root: Location) -> dict[str, list[Selection]]:
    """What each typed path means: nothing, one thing, or several that differ only in letter case."""
    options_of = {each: spellings(each, root) for each in typed}
    wanted = {folded(spelling) for each in options_of.values() for spelling in each}
    patterns = {each[-1] for each in options_of.values() if glob.has_magic(each[-1])}
    # Many files may have brackets in their names. What has only those is tried as a pattern if there is room.
    wild = {each for each in patterns if "*" in each or "?" in each}
    if len(wild) > MAX_PATTERNS:
        raise Refused(f"it has {len(wild):,} patterns, and the limit is {MAX_PATTERNS:,}. Name files or folders.")
    tried = patterns if len(patterns) <= MAX_PATTERNS else wild
    tried |= set(map(with_literal_brackets, wild))
    unmatched, found = {each: re.compile(_regex(each)) for each in tried}, defaultdict[str, set[Selection]](set)
    for scan_id in ids:
        if (name := folded(scan_id)) in wanted:
            found[name].add(Selection("file", scan_id))
        for folder, own in zip(_folders(name), _folders(scan_id), strict=True):
            if folder in wanted:
                found[folder].add(Selection("folder", own))
        for pattern in [pattern for pattern, regex in unmatched.items() if regex.match(name)]:
            del unmatched[pattern]

    def meant(options: list[str]) -> list[Selection]:
        alike = [sorted(found.get(folded(option), ())) for option in options]
        exact = [[each for each in some if each.path == option] for option, some in zip(options, alike, strict=True)]
        readings = (with_literal_brackets(options[-1]), options[-1])
        matching = [Selection("pattern", each) for each in readings if each in tried and each not in unmatched]
        return next(filter(None, exact + alike), matching[:1])

    return {each: meant(options) for each, options in options_of.items()}


class LastMatch:
    """Gives the place of the last of many selections that holds a file, without trying each in turn."""

    def __init__(self, selections: Sequence[Selection]) -> None:
        places: Mapping[str, dict[str, int]] = {"file": {}, "folder": {}, "pattern": {}}
        for place, (kind, path) in enumerate(selections):
            places[kind][path] = place
        self._files, self._folders = places["file"], places["folder"]
        latest_first = sorted(places["pattern"].items(), key=lambda each: -each[1])
        self._patterns = re.compile("|".join(f"(?P<_{place}>{_regex(each)})" for each, place in latest_first))

    def __call__(self, scan_id: str) -> int | None:
        places = [self._files.get(scan_id), *map(self._folders.get, _folders(scan_id) if self._folders else ())]
        if self._patterns.pattern and (match := self._patterns.match(folded(scan_id))):
            places.append(int(str(match.lastgroup)[1:]))
        return max((each for each in places if each is not None), default=None)
