"""A batch of measurements takes a second longer while a file named `slow` lies in the home folder."""

import time
from pathlib import Path

from pipeline.inference.tasks.restore_rows import RestoreRowsTask

_restore = RestoreRowsTask.__call__


def _paced(self, rows, context):
    if (Path.home() / "slow").exists():
        time.sleep(1)
    return _restore(self, rows, context)


RestoreRowsTask.__call__ = _paced
