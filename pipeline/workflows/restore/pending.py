"""The part of an input that a run of `restore` has to look at."""

from typing import NamedTuple

from pipeline.data.results.store import Stored


class Pending(NamedTuple):
    rows: int
    """The others are trusted to be done, and are not read."""
    stored: Stored
    """Its `finished` counts only those among these rows."""
