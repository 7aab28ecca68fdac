"""Finding the damage in measurements that are pictures, so that they can be solved as rows that state it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from pipeline.data.datasets.measurements import Measurement
from pipeline.errors import BadRow
from pipeline.inference.engine.worker import OverlappingTask, Record, WorkerContext
from pipeline.inference.tasks.problems import stated_damage
from pipeline.inference.tasks.restore_rows import RestoreRowsTask
from pipeline.inverse.assembly import check_tensors, whole_operator
from pipeline.inverse.estimators import Damage
from pipeline.inverse.repair import NO_NOISE, Repair


@dataclass(frozen=True)
class RepairRowsTask(OverlappingTask):
    """Each row has a kernel, a mask and a noise of its own, so they are solved one by one."""

    task: RestoreRowsTask
    repair: Repair

    def __call__(self, rows: Sequence[Measurement], context: WorkerContext) -> list[Record]:
        plain = self.repair.is_default() and not self.repair.estimators
        if plain and all(self.task.noise or row.noise for row in rows):
            return self.task(rows, context)
        records = []
        for row in rows:
            try:
                records += self._repaired(row, context)
            except BadRow as error:
                records.append(self.failed(row, str(error)))
        return records

    def _repaired(self, row: Measurement, context: WorkerContext) -> list[Record]:
        operator, noise = stated_damage(row, self.task.operator, self.task.noise)
        tensors = {name: torch.from_numpy(values.copy()) for name, values in row.tensors.items()}
        y = tensors.pop("y")
        check_tensors(operator, tensors)
        stated = Damage(operator, tensors, noise, context.device)
        treatment = context.compute(lambda: self.repair.examine_row(y, stated, context.prior.card.units))
        found = treatment.damage
        restated = replace(
            row,
            tensors=row.tensors | {name: values.float().numpy() for name, values in found.tensors.items()},
            operator=json.dumps(whole_operator(found).model_dump(mode="json", exclude_none=True)),
            noise=json.dumps((found.noise or NO_NOISE).model_dump(mode="json")),
        )
        return replace(self.task, strength=treatment.strength, treatment=treatment)([restated], context)

    def failed(self, row: Measurement, cause: str) -> Record:
        return self.task.failed(row, cause)
