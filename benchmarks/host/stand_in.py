"""A plugin that puts a sleep in place of all that a worker does on its device, and notes when each one ran."""

import json
import os
import time
from pathlib import Path

import torch

from pipeline.inference.tasks.restore_image import ImageRestorer, RestoredImage
from pipeline.inference.tasks.restore_rows import RestoreRowsTask
from pipeline.inverse.solve import Solution


def _sleep(rows):
    folder, began = Path(os.environ["STAND_IN_FOLDER"]), time.time()
    time.sleep(rows * float((folder / "seconds").read_text()))
    with (folder / "intervals").open("a") as file:
        print(json.dumps([began, time.time()]), file=file)


def _file(self, name, pixels, observed, context, page, masked):
    _sleep(1)
    details = {"solver": {}, "operator": {"kind": "identity"}, "noise": {"kind": "gaussian"}, "flags": []}
    return RestoredImage(pixels, 1.0, details, None)


def _rows(self, problems, ids, context):
    _sleep(len(ids))
    solution = Solution(torch.cat([each.y for each in problems]), torch.ones(len(ids)), {})
    return solution, {each: [] for each in ids}


ImageRestorer.__call__, RestoreRowsTask._solve = _file, _rows
