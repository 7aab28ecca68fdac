"""CSV files as spreadsheets save and open them."""

import csv
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

from pipeline.data.storage.location import Location
from pipeline.errors import Refused

MAX_BYTES = 64 * 2**20
_SEPARATORS, _TITLE_LINES = ",;\t|", 50
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_DECIMAL_COMMA, _MAYBE_THOUSANDS = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?"), re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class Sheet(NamedTuple):
    columns: list[str]
    """In lower case."""
    rows: list[tuple[int, dict[str, str]]]
    """Each row's number as a spreadsheet shows it, and its cells that are not empty, with any spaces around them."""
    above: list[str]
    """What the rows above the header have in the needed column. It should be a title."""


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula. An apostrophe before it keeps it text."""
    return f"'{cell}" if cell.lstrip().startswith(tuple("=+-@'")) or cell.startswith(("\t", "\r")) else cell


def with_decimal_point(cell: str) -> str:
    """0,5 as 0.5, and anything else as it is."""
    if _MAYBE_THOUSANDS.fullmatch(cell):
        raise Refused(f"{cell} may mean {cell.replace(',', '.')} or {cell.replace(',', '')}. Write one of those.")
    return cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell


def read_sheet(file: Location, key: str, needed: str) -> Sheet:
    """The header is the first row that names the `needed` column, and it shows the separator too."""
    text, where = _text(file, key), f"{key} {file}"
    headers = [found for each in _SEPARATORS if (found := _header(text, each, needed))]
    if not headers:
        raise Refused(f'{where} has no column "{needed}". Its header should be such as: {needed},strength')
    separator, start, columns = max(headers, key=lambda each: len(each[2]))
    for name in (name for name in columns if name and columns.count(name) > 1):
        raise Refused(f'{where} has the column "{name}" twice. Keep one.')
    rows, above, number, place = [], [], 0, columns.index(needed)
    try:
        for number, cells in _rows(text, separator, strict=True):
            filled = {index: cell for index, cell in enumerate(cells) if cell.strip()}
            above += [filled[place]] if number < start and place in filled and len(filled) > 1 else []
            if number <= start or not filled or _names(cells) == columns:
                continue
            for cell in (cell for index, cell in filled.items() if index >= len(columns) or not columns[index]):
                raise Refused(
                    f'{where}, row {number}: "{cell:.80}" stands under no heading. '
                    f'Name its column, or put a cell that holds a "{separator}" in quotes.'
                )
            rows.append((number, {columns[index]: cell for index, cell in filled.items()}))
    except csv.Error as error:
        raise Refused(f"{where}, row {number + 1}: its quotes do not match ({error}).") from error
    return Sheet([name for name in columns if name], rows, above)


def _text(file: Location, key: str) -> str:
    import charset_normalizer

    if not file.is_file():
        raise Refused(f"{key} {file} does not exist, or is not a file. Check its spelling.")
    content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise Refused(f"{key} {file} is larger than the limit of {MAX_BYTES:,} bytes. Name folders or patterns.")
    text = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=10).best()
    if text is None or content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise Refused(f"{key} {file} is not a CSV file. Save it as CSV in UTF-8.")
    return str(text).removeprefix("\ufeff")


def _rows(text: str, separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    lines = io.StringIO(text, newline="")
    return enumerate(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict), start=1)


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _header(text: str, separator: str, needed: str) -> tuple[str, int, list[str]] | None:
    for number, cells in _rows(text[: 2**16], separator, strict=False):
        if needed in _names(cells) and number <= _TITLE_LINES:
            return separator, number, _names(cells)
    return None
