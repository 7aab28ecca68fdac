"""From `restore`'s keys to what restores each picture of an archive."""

from collections.abc import Mapping

import numpy as np
import torch

from pipeline.errors import BadRow, Refused
from pipeline.inference.tasks.restore_image import ImageRestorer
from pipeline.inverse.assembly import implied_operator
from pipeline.workflows.common.operator_files import read_given
from pipeline.workflows.restore.config import RestoreConfig


def restorer_of(config: RestoreConfig, given: Mapping[str, np.ndarray] | None = None) -> ImageRestorer:
    """Refuse at once what would fail every file. `given` holds the kernel, if that has been read already."""
    if given is None:
        given = {"kernel": read_given("kernel", config.kernel)} if config.kernel else {}
    operator = config.whole_operator() or implied_operator(set(given))
    needs = set(operator.needs())
    if "kernel" in given.keys() - needs:
        raise Refused(f"kernel is set, but this {operator.kind} operator would not use it. Leave out one of the two.")
    remedies = {"kernel": "Set operator.sigma, or kernel=FILE.", "mask": "Set masks=FOLDER."}
    for name in sorted(needs - given.keys() - ({"mask"} if config.masks else set())):
        remedy = remedies.get(name, "An archive has none: store measurements in Parquet.")
        raise Refused(f"the operator {operator.kind} needs a {name}. {remedy}")
    try:
        operator.check({"mask": torch.ones(1, 1)} | {name: torch.tensor(values) for name, values in given.items()})
    except BadRow as error:
        raise Refused(f"kernel {config.kernel}: {error}") from error
    stated = operator if config.whole_operator() or given else None
    return ImageRestorer(
        config.solver,
        stated,
        config.noise,
        given,
        config.strength,
        config.samples,
        config.tile,
        config.seed,
        config.estimators,
        config.label,
        config.repair,
        config.keep_grain,
        config.unsure,
    )
