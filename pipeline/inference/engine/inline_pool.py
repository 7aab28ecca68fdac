"""The pool as one worker in the calling process, for work that is smaller than Ray's start-up."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import NoReturn

import torch

from pipeline.errors import Stopped
from pipeline.inference.engine.batching import ReaderContext, Skipped
from pipeline.inference.engine.pool_job import PoolJob
from pipeline.inference.engine.worker import Worker
from pipeline.runtime.cluster.resources import Plan
from pipeline.runtime.console import log

TRIAL_SECONDS, MOST_SECONDS_LEFT = 3.0, 30.0
"""After a trial, longer work goes to Ray, whose start-up is then a small part of it."""
MOST_PIXELS = 2**19
"""A larger row goes to Ray, where running out of memory fails that row and not the job."""


class _Leave(BaseException):
    """Unwinds the worker, which would take any `Exception` for a row's fault. Its cause, if any, is the job's error."""


class _InlineSupervision:
    def __init__(self, job: PoolJob, may_leave: bool) -> None:
        self._job, self._may_leave, self._began, self._worked = job, may_leave, time.monotonic(), 0.0

    def progress(self, worker: str, rows: float) -> None:
        self._worked = rows
        self.look()

    def skip(self, skipped: Skipped) -> None:
        self._job.stats.skipped += skipped.rows
        self.look()

    def look(self) -> None:
        job, seconds = self._job, time.monotonic() - self._began
        job.progress_bar.update(self._worked, job.stats.skipped)
        try:
            job.idle()
        except Exception as error:
            raise _Leave from error
        left = job.progress_bar.total - job.stats.skipped - self._worked
        # Readers report what they skipped only as they end. Earlier rows that are being redone were not skipped.
        unreported = (job.stored.finished if job.stored else 0) - job.stats.skipped
        left -= unreported if self._worked and 0 < unreported <= left else 0
        done = self._worked or job.stats.skipped
        # One row gains nothing from more workers.
        if self._may_leave and left > 1 and seconds > TRIAL_SECONDS and seconds * left > MOST_SECONDS_LEFT * done:
            raise _Leave

    def notify(self, text: str) -> None:
        log(text)

    def attempt(self, key: str) -> AbstractContextManager[int]:
        return nullcontext(0)

    def abandon(self, error: RuntimeError) -> NoReturn:
        raise _Leave from Stopped(f"The GPU takes no more work: {error}. With engine=ray, only a row would fail.")


@contextmanager
def _fresh_torch_settings(plan: Plan) -> Iterator[None]:
    """Set torch up as in a new worker's process, whatever the caller has set, and put that back afterwards."""
    cudnn = torch.backends.cudnn
    with ExitStack() as restore:
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        restore.callback(torch.set_default_dtype, torch.get_default_dtype())
        if plan.gpu:
            for name in ("benchmark", "allow_tf32"):
                # The second cannot be read once the caller has used torch's newer setting for it.
                with suppress(RuntimeError):
                    restore.callback(setattr, cudnn, name, getattr(cudnn, name))
        torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":
            restore.enter_context(torch.device("cpu"))
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            yield


def run_inline(job: PoolJob, plan: Plan, may_leave: bool) -> bool:
    """Whether the job is done. With `may_leave`, this stops as soon as the rest is better left to Ray."""
    plan, link, worker = replace(plan, workers=1, threads=plan.cores), _InlineSupervision(job, may_leave), None
    try:
        with _fresh_torch_settings(plan):
            for rows in (batch for reader in job.readers for batch in reader(ReaderContext(job.stored, link.skip))):
                if may_leave and max(row.pixels for row in rows) > MOST_PIXELS:
                    return False
                worker = worker or Worker("inline", job.work, job.prior_files, plan, link)
                job.add(worker(rows), plan)
                link.progress("inline", worker.done)
    except _Leave as leaving:
        if leaving.__cause__:
            raise leaving.__cause__ from None
        return False
    return True
