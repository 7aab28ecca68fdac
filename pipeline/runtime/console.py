"""What a person sees while a job runs. It goes to standard error."""

import logging
import os
import re
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from datetime import timedelta
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

LINE_SECONDS = 15
_LIBRARY_LOGGERS = ("ray", "ray.data", "ray.train", "mlflow", "alembic")
# A password may hold a slash, as many of Amazon's do. What follows a host's colon is a number.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^\s/]*|[^\s/@:]*:(?!\d+/)[^\s@]*)@")


def without_credentials(text: str) -> str:
    return _CREDENTIALS.sub("", text)


def without_secrets(uri: str) -> str:
    """A URI without its credentials and options. Any other text is unchanged."""
    return without_credentials(uri).partition("?")[0] if "://" in uri else uri


def log(text: str, file: TextIO | None = None) -> None:
    # Ids and file names are users' text: control characters in them must not steer the terminal.
    shown = "".join(each if each.isprintable() or each == "\n" else "?" for each in without_credentials(text))
    file = file or sys.stderr
    try:
        print(shown, file=file, flush=True)
    except BrokenPipeError:
        # Its reader, such as `head`, has left. The job goes on, and Python's last flush must not fail either.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), file.fileno())


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else str(timedelta(seconds=round(seconds)))


@contextmanager
def quiet(verbose: bool) -> Iterator[None]:
    """Hold back Ray's and MLflow's chatter, and no other logger's. Their errors reach us as exceptions."""
    handlers = [] if verbose else [each for name in _LIBRARY_LOGGERS for each in logging.getLogger(name).handlers]

    def callers_own(record: logging.LogRecord) -> bool:
        return record.name.partition(".")[0] not in _LIBRARY_LOGGERS

    # By a filter, since both libraries set their loggers' levels as they start.
    for handler in handlers:
        handler.addFilter(callers_own)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(callers_own)


@contextmanager
def silent_process() -> Iterator[None]:
    """Switch off all logging and warnings. Only the command may, since the process is its own."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


@contextmanager
def native_messages_hidden() -> Iterator[None]:
    """Within `silent_process`, hide what Ray's C++ writes to descriptor 2 as it starts. Python's output still shows.

    Keep it short: that is also where Ray says why it aborts.
    """
    if logging.root.manager.disable < logging.ERROR:
        yield
        return
    sys.stderr.flush()
    with open(os.dup(2), "w", errors="backslashreplace") as terminal, open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            with redirect_stderr(terminal if sys.stderr is sys.__stderr__ else sys.stderr):
                yield
        finally:
            os.dup2(terminal.fileno(), 2)


class ProgressBar:
    """A bar with the time left on a terminal, and a plain line now and then elsewhere."""

    def __init__(self, title: str, total: int, unit: str) -> None:
        self._title, self.total, self._unit = title, total, unit
        console = Console(stderr=True)
        columns = (
            TextColumn(title),
            BarColumn(24),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False),
        )
        self._bar = (
            Progress(*columns, console=console, transient=True, redirect_stderr=False)
            if console.is_interactive
            else None
        )
        self._task = self._bar.add_task("starting", total=total) if self._bar else None
        self._start: tuple[float, float] | None = None
        self._printed, self._said_starting = time.monotonic(), False

    def __enter__(self) -> "ProgressBar":
        if self._bar:
            self._bar.start()
        return self

    def starting_workers(self) -> None:
        """Say why nothing moves yet. A bar says that by itself."""
        if not self._bar and not self._said_starting:
            self._said_starting = True
            log(f"{self._title}: starting workers")

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def update(self, worked: float, skipped: int = 0, note: str = "") -> None:
        """`skipped` was done by an earlier run, so it says nothing of the speed."""
        now, done = time.monotonic(), min(worked + skipped, self.total)
        if self._start is None and worked:
            self._start = now, worked
        parts = [f"{int(done):,} of {self.total:,} {self._unit}", note]
        if self._start and worked > self._start[1]:
            speed = (worked - self._start[1]) / (now - self._start[0])
            parts.append(f"{duration((self.total - done) / speed)} left")
        text = ", ".join(filter(None, parts))
        if self._bar and self._task is not None:
            self._bar.update(self._task, completed=done, description=text if done else "starting")
        elif done and now - self._printed > LINE_SECONDS:
            self._printed = now
            log(f"{self._title}: {done / self.total:.0%}, {text}")
