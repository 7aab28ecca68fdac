"""The page of `compare`: each sampled picture under every trial, at full size."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import NamedTuple

import jinja2

from pipeline.evaluation.report.render import csp_hash

_LEAST_SIDE = 256
"""A smaller picture is enlarged by a whole factor, to about this."""


class Pane(NamedTuple):
    caption: str
    picture: str | None
    """Its path from the page. None if the trial failed."""
    remark: str = ""


class Comparison(NamedTuple):
    id: str
    panes: Sequence[Pane]
    size: tuple[int, int]
    """The width and height of the largest."""
    centre: Sequence[float]
    """The place to show first, as fractions of those."""

    @property
    def zoom(self) -> int:
        return max(1, _LEAST_SIDE // max(self.size))


def render_comparisons(
    facts: Mapping[str, str], table: Sequence[Mapping[str, str]], commands: Sequence[str], rows: Sequence[Comparison]
) -> str:
    """`table` has a row for each trial, and `commands` the command for each of those."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    source, script = (
        files(__package__).joinpath(f"side_by_side.{each}").read_text("utf-8") for each in ("html.jinja", "js")
    )
    script_hash = csp_hash(script)
    page = environment.from_string(source).render(
        facts=facts, table=table, commands=commands, rows=rows, script=script, script_hash=script_hash
    )
    return page.encode(errors="backslashreplace").decode()
