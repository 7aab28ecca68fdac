"""The outcome of a check, and the table of all of them."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

_WIDTH = 120


class Check(NamedTuple):
    name: str
    found: str
    remedy: str | None = None
    """Only a check that failed has one."""
    where: str = ""
    """The node, and the GPU if the check is about one."""

    @property
    def failed(self) -> bool:
        return self.remedy is not None


def table(checks: Sequence[Check]) -> list[str]:
    """A line for each check. What is found wraps in its column, and a remedy follows it there."""
    rows = [Check("Check", "Found", None, "Where"), *checks]
    where, name = max(len(row.where) for row in rows), max(len(row.name) for row in rows)
    lines = []
    for index, row in enumerate(rows):
        result = "Result" if index == 0 else "FAILED" if row.failed else "ok"
        start = f"{row.where:<{where}}  {row.name:<{name}}  {result:<6}  "
        paragraphs = [*row.found.splitlines(), *([f"Remedy: {row.remedy}"] if row.failed else [])]
        width = max(40, _WIDTH - len(start))
        wrapped = [line for each in paragraphs for line in textwrap.wrap(each, width, break_long_words=False)]
        lines += [(" " * len(start) if number else start) + line for number, line in enumerate(wrapped or [""])]
    return lines
