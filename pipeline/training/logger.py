"""What training tells MLflow. A thread sends it, so an outage holds nothing up, and what is missed is sent later."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pipeline.data.results.manifest import Damaged, read_json, write_json
from pipeline.networks.prior import CARD, WEIGHTS
from pipeline.runtime.console import log
from pipeline.runtime.tracking.mlflow_models import MLMODEL, log_prior
from pipeline.runtime.tracking.runs import MlflowFault, Point, Run
from pipeline.training.checkpoints import Checkpoints

UNSENT = "unsent.json"
SEND_SECONDS, RETRY_SECONDS, PARTING_SECONDS = 1, 5, 5


class AsyncLogger:
    def __init__(self, checkpoints: Checkpoints, run: Run) -> None:
        self._checkpoints, self._run, self._unsent = checkpoints, run, checkpoints.folder / UNSENT
        self._stored = self._unsent.exists()
        self._points = [Point(*point) for point in read_json(self._unsent)["points"]] if self._stored else []
        self._files: list[tuple[str | None, str, bytes]] = []
        # An earlier job may have ended between saving a checkpoint and logging it.
        self._saves, self._saves_logged = 1, 0
        self._last_step = max([run.last_step("loss"), *(point.step for point in self._points)])

    def measured(self, step: int, metrics: dict[str, float]) -> None:
        # A resumed run repeats the steps after its checkpoint, and MLflow would keep both values.
        if step > self._last_step:
            self._last_step = step
            self._points.append(Point(step, metrics, time.time()))

    def saved(self) -> None:
        self._saves += 1

    def file(self, name: str, content: bytes, folder: str | None = None) -> None:
        self._files.append((folder, name, content))

    def send(self) -> None:
        """Sending a point twice does no harm: MLflow drops one with the same time, step and value."""
        points, saves = self._points[:], self._saves
        self._run.log_metrics(points)
        del self._points[: len(points)]
        if self._stored:
            self._unsent.discard()
            self._stored = False
        if saves > self._saves_logged:
            self._log_checkpoints()
            self._saves_logged = saves
        while self._files:
            folder, name, content = self._files[0]
            self._run.log_files({name: content}, folder)
            del self._files[0]

    def _log_checkpoints(self) -> None:
        """Log each checkpoint's prior that the run lacks, and only then let old checkpoints go."""
        steps = self._checkpoints.steps()
        for step in steps:
            if MLMODEL not in self._run.files(f"step-{step}"):
                with suppress(Damaged):
                    log_prior(self._run, f"step-{step}", self._checkpoints.read(step, (WEIGHTS, CARD)))
        self._checkpoints.prune(max(steps, default=0))

    def _store(self) -> None:
        """In an outage: keep the metrics for the next job, and the disk from filling up."""
        with suppress(OSError):
            self._checkpoints.thin_out()
            if points := self._points[:]:
                self._stored = True
                write_json(self._unsent, {"points": points})

    def _keep_sending(self, leaving: threading.Event) -> None:
        down = last = False
        while not last:
            last = leaving.wait(RETRY_SECONDS if down else SEND_SECONDS)
            try:
                self.send()
                down = False
            except (MlflowFault, OSError) as error:
                if not down and isinstance(error, MlflowFault):
                    log("MLflow does not answer. Training goes on, and what it missed is sent later.")
                down = True
                self._store()

    @contextmanager
    def sending(self) -> Iterator[None]:
        leaving = threading.Event()
        thread = threading.Thread(target=self._keep_sending, args=(leaving,), daemon=True)
        thread.start()
        patience: float | None = PARTING_SECONDS
        try:
            yield
            patience = None
        finally:
            leaving.set()
            thread.join(patience)
            self._store()
