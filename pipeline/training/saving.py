"""Writing checkpoints beside training, which waits only while the weights are copied."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import safetensors.torch
from torch import Tensor

from pipeline.data.storage.lease import Lease
from pipeline.networks.prior import Prior
from pipeline.training.checkpoints import STATE, Checkpoints


class Saver:
    """One checkpoint at a time, so slow storage holds training up and does not fill the memory."""

    def __init__(self, checkpoints: Checkpoints, lease: Lease, saved: Callable[[int], None]) -> None:
        self._checkpoints, self._lease, self._saved = checkpoints, lease, saved
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def start(self, step: int, prior: Prior, state: dict[str, Tensor]) -> None:
        self.finish()
        self._writing = self._thread.submit(self._write, step, {**prior.files(), STATE: safetensors.torch.save(state)})

    def _write(self, step: int, files: Mapping[str, bytes]) -> None:
        self._lease.check()
        self._checkpoints.save(step, files)
        self._saved(step)

    def check(self) -> None:
        """Raise the error of a background write that has failed."""
        if self._writing and self._writing.done():
            self.finish()

    def finish(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()
