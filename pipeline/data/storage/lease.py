"""One job at a time in a folder, on storage that has no locks. docs/operations.md states what this does not cover.

A holder keeps two files: a claim, written once, and a heartbeat, written again and again. Whoever finds only stale
heartbeats deletes their claims, and a holder whose claim is gone stops. Each side writes before it reads, so at least
one of two sees the other. Ages are differences between the storage's own file times, so clocks need not agree.
"""

import math
import random
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from pyarrow.fs import FileSelector

from pipeline.data.storage.location import Location
from pipeline.errors import Refused, Stopped

HEARTBEAT_SECONDS = 2.0
EXPIRY_SECONDS = 20.0
WAIT_SECONDS = 45.0
REWRITE_SECONDS = 1.5
"""Google Cloud Storage takes one write a second to a name, so on object stores a younger heartbeat is kept."""
_PULSING = threading.Lock()
_PREFIX, _CLAIM, _HEARTBEAT = ".lease-", ".claim", ".pulse"


class Lease:
    def __init__(self, folder: Location, what: str) -> None:
        self._folder, self._what, self._host = folder, what, socket.gethostname().encode()
        self.after_crash = False
        """Whether the holder before this one never let go."""
        self._take_new_name()

    def _take_new_name(self) -> None:
        self._name, self._last_heartbeat = _PREFIX + uuid.uuid4().hex, -math.inf
        self.claim, self._heartbeat = self._folder / (self._name + _CLAIM), self._folder / (self._name + _HEARTBEAT)

    def _write_heartbeat(self) -> None:
        with _PULSING:
            if not (self._folder.scheme and 0 <= time.time() - self._last_heartbeat < REWRITE_SECONDS):
                began = time.time()
                self._heartbeat.write(self._host)
                self._last_heartbeat = began

    def confirm(self) -> None:
        """Call this just before each change to what the lease guards."""
        self._write_heartbeat()
        self.check()

    def check(self) -> None:
        """For a holder's workers, who must not keep its lease alive."""
        if not self.claim.exists():
            raise Stopped(
                f"{self._what} is no longer this job's. Its storage is gone or is not seen from every node, or another "
                f"job took over when this one was silent for {EXPIRY_SECONDS:.0f} s. Run the job again."
            )

    def _others(self) -> tuple[list[Location], list[Location]]:
        """Other jobs' unexpired heartbeats, and all their lease files with the claims first."""
        self._write_heartbeat()
        listed = self._folder.filesystem.get_file_info(FileSelector(self._folder.path))
        times = {each.base_name: each.mtime_ns for each in listed if each.is_file}
        oldest = times.get(self._heartbeat.name, 0) - EXPIRY_SECONDS * 1e9
        names = [name for name in times if name.startswith(_PREFIX) and not name.startswith(self._name)]
        names.sort(key=lambda name: name.endswith(_HEARTBEAT))
        live = [self._folder / name for name in names if name.endswith(_HEARTBEAT) and times[name] > oldest]
        return live, [self._folder / name for name in names]

    def _try(self) -> list[Location]:
        """Take the lease, or give the heartbeats that are in the way."""
        live, files = self._others()
        if not live:
            self.after_crash |= any(file.name.endswith(_CLAIM) for file in files)
            for file in files:
                file.discard()
            self.claim.write(self._host)
            # A holder that woke up meanwhile may be in the middle of a write.
            live, _ = self._others()
        if live:
            self._release()
            self._take_new_name()
        return live

    def _release(self) -> None:
        self.claim.discard()
        self._heartbeat.discard()

    def _beat(self, leaving: threading.Event) -> None:
        with suppress(Stopped):
            while not leaving.wait(HEARTBEAT_SECONDS):
                # The job finds lost storage by itself, at its next write.
                with suppress(OSError):
                    self.confirm()


@contextmanager
def leased(folder: Location, what: str, log: Callable[[str], None]) -> Iterator[Lease]:
    """Wait for an earlier holder to end or to fall silent, and refuse if it does neither. `what` starts messages."""
    lease, leaving, deadline = Lease(folder, what), threading.Event(), time.monotonic() + WAIT_SECONDS
    thread = threading.Thread(target=lease._beat, args=(leaving,), daemon=True)
    try:
        if lease._try():
            log(f"{what} is in use. Waiting up to {WAIT_SECONDS:.0f} s to see whether that job is still alive.")
            while live := lease._try():
                if time.monotonic() > deadline:
                    raise Refused(f"{what} is in use by a running job{_where(live[0])}. Wait for it, or stop it.")
                # At random, or two that began together would keep making way for each other.
                time.sleep(random.uniform(0.2, 1) * HEARTBEAT_SECONDS / 2)
        thread.start()
        yield lease
    finally:
        leaving.set()
        if thread.is_alive():
            thread.join()
        with suppress(OSError):
            lease._release()


def _where(heartbeat: Location) -> str:
    try:
        return f" on {heartbeat.read(255).decode(errors='replace')}"
    except OSError:
        return ""
