"""Telling when a run has diverged, whether or not its loss is still finite."""

import math
from collections import deque

MAX_LOSS_RATIO, MAX_LAST_LOSS_RATIO = 100.0, 10.0
"""The most that the loss may be, as a multiple of an untrained network's: at any time, and at the end.

Short runs of `tiny` that only overshot reached about 2, and those that diverged over 1,000.
"""
JUDGED_STEPS = 20


class DivergenceCheck:
    """Compares the recent losses with those that a network whose output is zero would have had on the same batches."""

    def __init__(self) -> None:
        self._recent: deque[tuple[int, float, float]] = deque()

    def verdict(self, step: int, loss: float, untrained: float, last: bool) -> str | None:
        """What is wrong, if anything. The two losses are sums over the steps since the call before."""
        if not math.isfinite(loss):
            return "The loss was not finite"
        self._recent.append((step, loss, untrained))
        while self._recent[0][0] <= step - JUDGED_STEPS:
            self._recent.popleft()
        ratio = sum(each[1] for each in self._recent) / sum(each[2] for each in self._recent)
        if ratio > (MAX_LAST_LOSS_RATIO if last else MAX_LOSS_RATIO):
            return f"The loss had grown to {ratio:.3g} times that of an untrained network"
        return None
