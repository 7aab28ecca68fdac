"""Settings of their own for some files of an archive: read from a CSV file, and remembered by the output."""

import copy
import difflib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from pipeline.configuration import build_config, read_arguments
from pipeline.data.datasets.image_folder import ImageFile
from pipeline.data.datasets.mask_names import folded
from pipeline.data.datasets.paths import LastMatch, Selection, select, spellings, with_literal_brackets
from pipeline.data.datasets.spreadsheet import Sheet, read_sheet, with_decimal_point
from pipeline.data.results.manifest import OVERRIDES, read_json, write_json
from pipeline.data.storage.compact import Packed
from pipeline.data.storage.location import Location
from pipeline.errors import Refused
from pipeline.inference.tasks.restore_image import ImageRestorer
from pipeline.runtime.console import count, log
from pipeline.settings import dotted_keys, flatten
from pipeline.workflows.common.operator_files import digests, read_given
from pipeline.workflows.restore.config import PER_FILE, RestoreConfig
from pipeline.workflows.restore.restorers import restorer_of

REMARKS = ("note", "notes", "comment", "comments")
_STATED_DAMAGE = ("operator", "kernel", "noise", "masks")
_SHOWN = 5


class Correction(NamedTuple):
    cells: Mapping[str, str]
    """As they were typed."""
    kernel: list[Any] | None = None
    """The values of the file that the cell `kernel` named. A later run may not find that file."""


class _Effect(NamedTuple):
    overrides: str
    """As `ImageFile` holds them. Empty if the correction comes to the job's own settings."""
    masked: bool


class Overrides:
    def __init__(self, config: RestoreConfig, output: Location) -> None:
        self._config, self._file = config, output / OVERRIDES
        self.restorers: dict[str, ImageRestorer] = {"": restorer_of(config)}
        """By `ImageFile.overrides`."""
        self.kernels: dict[str, str] = {}
        """The file that a correction named, by the digest of its values."""
        self._effects: dict[str, _Effect] = {}
        self._given: dict[Selection, Correction] = {}
        self._use(self._remembered())

    def read(self, ids: Iterable[str], root: Location) -> None:
        """Check the file that `overrides` names against these files. Its rows count from `remember` on."""
        if not self._config.overrides:
            return
        file = Location.parse(self._config.overrides, "overrides")
        sheet = read_sheet(file, "overrides", "path")
        with _prefixed(f"overrides {file}"):
            _check_columns(sheet)
            for number in (number for number, cells in sheet.rows if "path" not in cells):
                raise Refused(f"row {number} has no path. For every file, write *.")
            meanings = select([*sheet.above, *(cells["path"] for _, cells in sheet.rows)], ids, root)
            _check_paths(sheet, meanings, root, {folded(each.path) for each in self._corrections})
        kernels: dict[str, list[Any]] = {}
        for number, row in sheet.rows:
            with _prefixed(f"overrides {file}, row {number}"):
                _check_split_number(row, sheet.columns)
                typed = {key: cell.strip() for key, cell in row.items() if key not in ("path", *REMARKS)}
                cells = {key: with_decimal_point(cell) for key, cell in typed.items()}
                if (kernel := self._config_with(cells).kernel if "kernel" in cells else None) and kernel not in kernels:
                    kernels[kernel] = read_given("kernel", kernel).tolist()
                correction = Correction(cells, kernels.get(kernel or ""))
                self._effect(correction)
            for selection in meanings[row["path"]]:
                self._given.pop(selection, None)
                self._given[selection] = correction

    def changed(self, scans: Iterable[ImageFile]) -> Packed[ImageFile]:
        """The files to which the given rows give other settings than they had, with those."""
        if not self._given:
            return Packed()
        before, after = copy.copy(self), copy.copy(self)
        before._use(earlier := self._remembered())
        after._use(self._kept(earlier) | self._given)
        return Packed(new for scan in scans if (new := after.applied(scan)).overrides != before.applied(scan).overrides)

    def _kept(self, earlier: Mapping[Selection, Correction]) -> dict[Selection, Correction]:
        return {selection: each for selection, each in earlier.items() if selection not in self._given}

    def remember(self) -> None:
        """Once the output is this job's: add the given corrections after the earlier ones, and store them all."""
        earlier = self._remembered()
        kept = self._kept(earlier)
        self._use(kept | self._given)
        if list(self._corrections.items()) != list(earlier.items()):
            rows = [selection._asdict() | each._asdict() for selection, each in self._corrections.items()]
            write_json(self._file, {"corrections": rows})
        if held := sum(bool(each.cells) for each in kept.values()):
            log(f"This output keeps {count(held, 'correction')} from before. A row of empty cells undoes them.")

    def applied(self, scan: ImageFile) -> ImageFile:
        if not self._corrections or (place := self._last_match(scan.id)) is None:
            return scan
        effect = self._in_order[place]
        scan = scan._replace(overrides=effect.overrides)
        return scan if effect.masked else scan._replace(mask=None, fault=None)

    def _remembered(self) -> dict[Selection, Correction]:
        rows = read_json(self._file)["corrections"] if self._file.exists() else []
        return {Selection(row["kind"], row["path"]): Correction(row["cells"], row["kernel"]) for row in rows}

    def _use(self, corrections: dict[Selection, Correction]) -> None:
        with _prefixed(f"a correction that {self._file} holds"):
            self._in_order = [self._effect(each) for each in corrections.values()]
        self._corrections = corrections
        self._last_match: Callable[[str], int | None] = LastMatch(list(corrections))

    def _config_with(self, cells: Mapping[str, str]) -> RestoreConfig:
        arguments, job = [f"{key}={cell}" for key, cell in cells.items()], self._config.stated()
        if (
            "repair" in cells
            and not build_config(RestoreConfig, job | read_arguments([f"repair={cells['repair']}"])).repair
        ):
            # The file is to be left as it was, whatever damage the job states.
            job |= dict.fromkeys(_STATED_DAMAGE) | {"samples": 1, "solver": "auto", "enlarge": 1}
        return build_config(RestoreConfig, read_arguments(arguments, over=job))

    def _effect(self, correction: Correction) -> _Effect:
        if (key := json.dumps(correction, sort_keys=True)) not in self._effects:
            config, job = self._config_with(correction.cells), self.restorers[""]
            kernel = correction.kernel and {"kernel": np.array(correction.kernel, np.float32)}
            restorer = restorer_of(config, kernel or (job.given if config.kernel else {}))
            own, usual = _settings(config, restorer), _settings(self._config, job)
            changed = {name: own.get(name) for name in own.keys() | usual.keys() if own.get(name) != usual.get(name)}
            overrides = json.dumps(changed, sort_keys=True) if changed else ""
            if kernel:
                self.kernels[own["kernel"]] = correction.cells["kernel"]
            self.restorers.setdefault(overrides, restorer)
            self._effects[key] = _Effect(overrides, bool(config.masks))
        return self._effects[key]


def _settings(config: RestoreConfig, restorer: ImageRestorer) -> dict[str, Any]:
    values = config.model_dump(mode="json", include=set(PER_FILE) - {"kernel"})
    return flatten(values | digests(restorer.given) | {"masks": bool(config.masks)})


@contextmanager
def _prefixed(where: str) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise Refused(f"{where}: {error}") from error


def _check_split_number(row: Mapping[str, str], columns: Sequence[str]) -> None:
    """Without quotes, 0,5 is two cells, and a remark after a number would swallow the second."""
    for column, following in pairwise(columns):
        whole, fraction = (row.get(each, "").strip() for each in (column, following))
        if following in REMARKS and column != "path" and whole.isdigit() and fraction.isdigit():
            raise Refused(f"{column} may be {whole} or {whole}.{fraction}. Write {whole}.{fraction}, or {whole}.0.")


def _check_columns(sheet: Sheet) -> None:
    every = [key for key, _, _ in dotted_keys([RestoreConfig])]
    known = ["path", *REMARKS, *PER_FILE, *(key for key in every if key.partition(".")[0] in PER_FILE)]
    for column in (column for column in sheet.columns if column not in known):
        if column in every:
            raise Refused(f'the column "{column}" is for a whole job. A file may have its own {", ".join(PER_FILE)}.')
        guesses = difflib.get_close_matches(column, known, 1)
        remedy = f"Did you mean {guesses[0]}?" if guesses else f"Use {', '.join(PER_FILE)}, or note for remarks."
        raise Refused(f'the column "{column:.80}" is not a setting. {remedy}')


def _check_paths(sheet: Sheet, meanings: Mapping[str, list[Selection]], root: Location, remembered: set[str]) -> None:
    for path in (path for path in sheet.above if meanings[path]):
        raise Refused(f'the row for "{path}" stands above the header. Move the header to the top.')
    unmatched = []
    for number, cells in sheet.rows:
        path, meant = cells["path"], meanings[cells["path"]]
        if len(meant) > 1:
            raise Refused(
                f'"{path}" in row {number} may be {meant[0].path} or {meant[1].path}. Spell it as one of them.'
            )
        # A schedule may name the same file every night, after what one of its rows named has left the archive.
        if not meant and remembered.isdisjoint(
            folded(each) for spelling in spellings(path, root) for each in (spelling, with_literal_brackets(spelling))
        ):
            unmatched.append(f'"{path:.200}" (row {number})')
    if unmatched:
        more = f" and {len(unmatched) - _SHOWN:,} more" if len(unmatched) > _SHOWN else ""
        raise Refused(
            f"no file matches {', '.join(unmatched[:_SHOWN])}{more}. A path is that of an original below {root}."
        )
